"""The fields of an example file: their names, binary layouts and valid values."""

import math
import struct
from collections.abc import Sequence
from enum import StrEnum

from lensjax.examples.example_set import DEFAULT_TIMES, TIME_NAMES

# In the order in which a binary file stores them.
SETTING_NAMES = (*TIME_NAMES, "defI", "actI", "defT", "actT")
DEFAULT_SETTINGS = frozendict(zip(SETTING_NAMES, (*DEFAULT_TIMES, 0.0, 1.0, 0.0, 1.0), strict=True))

MAGIC_NUMBER = b"\xaa\xaa\xaa\xaa"
BOOL = struct.Struct(">?")
INT32 = struct.Struct(">i")
FLOAT32 = struct.Struct(">f")
SETTING_VALUES = struct.Struct(f">{len(SETTING_NAMES)}f")
EXAMPLE_HEADER = struct.Struct(">fiI")  # Frequency, event count, count of events with overrides.
RANGE_HEADER = struct.Struct(">I?i")  # Entry count, sparse flag, first unit of a dense range.

INFINITE_VALUE_MESSAGE = "A value is infinite in float32. Write - or NaN for an absent value."
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # The minimum magnitude that rounds to infinity.

type Spans = Sequence[tuple[int, int]] | None
"""Inclusive `(first, last)` index pairs. None selects all units or events."""


class Role(StrEnum):
    """Whether a pattern holds the inputs or the targets of an event."""

    INPUTS = "inputs"
    TARGETS = "targets"

    @property
    def group_type(self) -> str:
        """The type of the groups that accept patterns with this role."""
        return "INPUT" if self is Role.INPUTS else "OUTPUT"


class ParseError(Exception):
    """An error in a file's contents. `read_examples` adds the location and raises `FileError`."""


def validate_finite(value: float) -> float:
    """Return `value` unless it is infinite in float32. NaN, an absent value, is valid."""
    if abs(value) >= _FLOAT32_OVERFLOW:
        raise ParseError(INFINITE_VALUE_MESSAGE)
    return value


def validate_frequency(value: float) -> float:
    """Return `value` if it is finite and nonnegative."""
    if not 0 <= value < _FLOAT32_OVERFLOW:
        raise ParseError(f"`freq` must be a nonnegative number, got {validate_finite(value):g}.")
    return value


def validate_setting(name: str, value: float, in_header: bool) -> float:
    """Return `value` if it is valid for the setting `name`.

    An event inherits the header's time if its time is NaN, so the header's cannot be NaN.
    """
    if name in TIME_NAMES and (value < 0 or (in_header and math.isnan(value))):
        raise ParseError(f"`{name}` must be a nonnegative number of intervals, got {value:g}.")
    return validate_finite(value)


def make_span_error(kind: str, first: int, last: int, size: int, container: str) -> ParseError:
    """Return the error for an invalid span of the `size` units or events in `container`."""
    if first > last:
        return ParseError(f"The {kind} span {first}-{last} is in descending order.")
    return ParseError(
        f"{kind.capitalize()} {last} is out of range: the {kind} count of {container} is {size}, "
        f"and indices start at 0."
    )
