"""Parse text that contains only numbers, as weight files and output files do."""

import itertools
import math
import os
import re
from array import array

import numpy as np

from lensjax.formats.files import FileError
from lensjax.utils.types import FilePath

_COMMENT_PATTERN = re.compile("^#.*", re.MULTILINE)
_TOKEN_PATTERN = re.compile(r"\S+")
# A chunk ends at a token boundary. Its length bounds the memory that `str.split` allocates.
_CHUNK_PATTERN = re.compile(r"\S.{0,65536}\S*", re.DOTALL)


class NumberParser:
    """Parses whitespace-separated numbers, and reports errors by line.

    Attributes:
        values: All numbers in the text as float64, with NaN for the token `-`.
    """

    def __init__(self, text: str, path: FilePath) -> None:
        self._text = _COMMENT_PATTERN.sub("", text)
        self._path = os.fspath(path)
        values = array("d")
        for chunk in _CHUNK_PATTERN.finditer(self._text):
            for token in chunk[0].split():
                try:
                    values.append(math.nan if token == "-" else float(token))
                except ValueError:
                    message = f"Expected a number, got {token[:30]!r}."
                    if "," in token:
                        message += (
                            " Replace a decimal comma with a point, and separate numbers with "
                            "whitespace."
                        )
                    raise self.make_error(len(values), message) from None
        self.values = np.asarray(values)

    def get_integer(self, index: int, description: str) -> int:
        """Return `values[index]`, which must be a 32-bit integer. Errors name `description`."""
        if index >= len(self.values):
            raise self.make_error(index, f"The file ends before {description}: it is truncated.")
        value = float(self.values[index])
        if not value.is_integer() or abs(value) >= 2**31:
            raise self.make_error(index, f"Expected {description}, got {value:g}.")
        return int(value)

    def make_error(self, index: int, message: str) -> FileError:
        """Return an error at the line of token `index`, or of the last token if there are fewer."""
        offset = 0
        for token in itertools.islice(_TOKEN_PATTERN.finditer(self._text), index + 1):
            offset = token.start()
        line_number = self._text.count("\n", 0, offset) + 1
        return FileError(f"{self._path}, line {line_number}: {message}")
