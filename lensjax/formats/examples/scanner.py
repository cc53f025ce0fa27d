"""The lexical scanner of text example files."""

import math
import re
import struct

from lensjax.formats.examples.limits import MAX_BRACKET_DEPTH, MAX_LIST_LENGTH, validate_list_length
from lensjax.formats.examples.schema import FLOAT32, INFINITE_VALUE_MESSAGE, ParseError, Spans

NUMBER = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|nan)|-", re.ASCII | re.I)
INTEGER = r"\d{1,18}+(?!\d)"
WORD = re.compile(r'[^\s\0{}()\[\]"]+', re.ASCII)
CLOSING_DELIMITERS = {"{": "}", "(": ")", "[": "]", '"': '"'}

_WHITESPACE = re.compile(r"\s*", re.ASCII)
_TOKEN = re.compile(r"\s*+([A-Za-z]++:|\d++|.?)", re.ASCII)
_FLOAT_LIST = re.compile(r"(?:[-+.0-9 \t\n\f\v]++|[eE](?=[-+0-9])|[Nn][Aa][Nn])*+")
_SPAN = re.compile(rf"\s*+({INTEGER})(?:\s*+-\s*+({INTEGER}))?", re.ASCII)
_WILDCARD = re.compile(r"\s*+\*", re.ASCII)
_DELIMITER_OR_ESCAPE = re.compile(r'\\.|[{}()\[\]"]')
_COMMENT = re.compile(r"\n#.*")
_ERROR_EXCERPT = re.compile(r"[^\s;]{0,30}", re.ASCII)
# Most patterns contain only these literals, and a lookup is twice as fast as a conversion.
_PACKED_LITERALS = {"-": FLOAT32.pack(math.nan)} | {
    str(integer): FLOAT32.pack(integer) for integer in range(-1, 10)
}


class Scanner:
    """Reads tokens, numbers, spans and strings from a text.

    Attributes:
        text: The text without comment lines, after a leading newline.
        token: The last key, integer or character from `read_token`, or "" at the end of `text`.
        offset: The index in `text` of the first unread character.
        error_offset: The index in `text` at which an error is reported.
    """

    def __init__(self, text: str) -> None:
        self._original_text = text
        self.text = _COMMENT.sub("", "\n" + text)
        self.token = ""
        self.offset = 0
        self.error_offset = 0

    def read_token(self) -> str:
        """Read the next token, store it in `token` and return it."""
        match = self._consume_pattern(_TOKEN)
        self.error_offset, self.token = match.start(1), match[1]
        return self.token

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character without consuming it."""
        self.error_offset = self._consume_pattern(_WHITESPACE).end()
        return self.text[self.offset : self.offset + 1]

    def read_float(self) -> float:
        """Read the number that follows the key in `token`."""
        self.peek_character()
        match = NUMBER.match(self.text, self.offset)
        if not match:
            raise self.make_syntax_error(f"a number after {self.token!r}")
        self.offset = match.end()
        return parse_float(match[0])

    def read_packed_floats(self) -> bytes:
        """Read zero or more numbers, and return them as big-endian float32."""
        list_match = self._consume_pattern(_FLOAT_LIST)
        literals = list_match[0].split(None, MAX_LIST_LENGTH)
        validate_list_length(len(literals))
        try:
            return b"".join(map(_PACKED_LITERALS.__getitem__, literals))
        except KeyError:
            pass
        try:
            values = map(parse_float if "-" in literals else float, literals)
            return struct.pack(f">{len(literals)}f", *values)
        except OverflowError:
            raise ParseError(INFINITE_VALUE_MESSAGE) from None
        except ValueError:
            matches = re.finditer(r"\S+", list_match[0])
            invalid_match = next(match for match in matches if not NUMBER.fullmatch(match[0]))
            self.error_offset = list_match.start() + invalid_match.start()
            raise self.make_syntax_error("a number (units and spans follow i:, t: or b:)") from None

    def read_spans(self) -> Spans:
        """Read zero or more indices and spans. Return None for `*`, which selects all indices."""
        spans: list[tuple[int, int]] = []
        while len(spans) <= MAX_LIST_LENGTH and (match := _SPAN.match(self.text, self.offset)):
            self.offset = match.end()
            spans.append((int(match[1]), int(match[2] or match[1])))
        validate_list_length(len(spans))
        if not spans and (match := _WILDCARD.match(self.text, self.offset)):
            self.offset = match.end()
            return None
        return spans

    def read_string(self) -> str:
        """Read an unquoted word, or the text between balanced brackets or quotes."""
        if self.peek_character() not in CLOSING_DELIMITERS:
            if not WORD.match(self.text, self.offset):
                raise self.make_syntax_error("a word, or text in brackets")
            return self._consume_pattern(WORD)[0]
        start, delimiter_stack = self.offset, [CLOSING_DELIMITERS[self.text[self.offset]]]
        for match in _DELIMITER_OR_ESCAPE.finditer(self.text, start + 1):
            if match[0] == delimiter_stack[-1]:
                delimiter_stack.pop()
            elif match[0] in CLOSING_DELIMITERS and len(delimiter_stack) < MAX_BRACKET_DEPTH:
                delimiter_stack.append(CLOSING_DELIMITERS[match[0]])
            elif len(match[0]) == 1:
                break
            if not delimiter_stack:
                self.offset = match.end()
                return self.text[start + 1 : match.start()]
        raise ParseError(
            f"The {self.text[start]!r} is unclosed, or the brackets and quotes within it are "
            f"unbalanced: {delimiter_stack[-1]!r} is missing. Escape an unmatched delimiter with "
            f"a backslash."
        )

    def make_syntax_error(self, expected: str) -> ParseError:
        """Return the error for the text at `error_offset`, with a hint about its probable cause."""
        start = self.error_offset
        match = _ERROR_EXCERPT.match(self.text, start)
        excerpt = (match[0] if match else "") or self.text[start : start + 1]
        if re.match(r"[-+]?inf(inity)?\b", excerpt, re.I):
            return ParseError(INFINITE_VALUE_MESSAGE)
        hint = ""
        if re.match(r"[-+.\d]*,", excerpt):
            hint = " Replace a decimal comma with a point, and separate numbers with whitespace."
        elif excerpt.startswith("#"):
            hint = " A comment must be on a separate line, with # as its first character."
        elif excerpt.startswith('"'):
            hint = " If a spreadsheet added quotes around cells, remove them."
        elif excerpt and not (excerpt[0].isascii() and excerpt[0].isprintable()):
            hint = f" U+{ord(excerpt[0]):04X} is not printable ASCII: retype it, or set `encoding`."
        actual = repr(excerpt) if excerpt else "the end of the file"
        return ParseError(f"Expected {expected}, got {actual}.{hint}")

    def compute_line_number(self) -> int:
        """Return the line number of `error_offset` in the original text, which has comments.

        An error at the end of the file is reported on the last line that has a token.
        """
        offset = min(self.error_offset, len(self.text.rstrip()))
        original_text, removed_length = "\n" + self._original_text, 0
        for comment in _COMMENT.finditer(original_text):
            if comment.start() - removed_length >= offset:
                break
            removed_length += len(comment[0])
        return max(original_text.count("\n", 0, offset + removed_length), 1)

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Advance `offset` past `pattern`, which must match."""
        match = pattern.match(self.text, self.offset)
        assert match
        self.offset = match.end()
        return match


def parse_float(literal: str) -> float:
    """Convert `literal` to a float. "-" denotes an absent value, which is NaN."""
    return math.nan if literal == "-" else float(literal)
