"""Encode and decode the records of an output file, one for each example.

The text and binary formats contain the same numbers in the same order.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lensjax.formats.files import FileError, decode_text, read_file_bytes
from lensjax.formats.numbers import NumberParser
from lensjax.utils.types import FilePath

_MAX_INT32 = 2**31 - 1


class OutputRecord(NamedTuple):
    """One example's record.

    Attributes:
        update: The model's update count.
        example: The example's index in its set.
        events: The event index of each tick, `[tick]`.
        groups: Each group's outputs as `[tick, unit, 1]`, or outputs and targets as
            `[tick, unit, 2]`.
    """

    update: int
    example: int
    events: np.ndarray
    groups: list[np.ndarray]


class _GroupHeader(NamedTuple):
    size: int
    has_targets: bool

    @property
    def values_per_unit(self) -> int:
        return 2 if self.has_targets else 1


class _FieldDtypes(NamedTuple):
    integer: str
    flag: str
    real: str


_BINARY_DTYPES = _FieldDtypes(integer=">i4", flag="u1", real=">f4")
# Text is first parsed into a float64 array, which is then decoded like a binary file.
_TEXT_DTYPES = _FieldDtypes(integer="f8", flag="f8", real="f8")


def encode_binary_record(record: OutputRecord) -> bytes:
    """Return `record` in the big-endian binary format."""
    group_headers = _get_group_headers(record)
    ticks = np.empty(len(record.events), _build_tick_dtype(_BINARY_DTYPES, group_headers))
    ticks["tick"], ticks["event"] = np.arange(len(ticks)), record.events
    for group_index, (values, header) in enumerate(zip(record.groups, group_headers, strict=True)):
        fields = ticks[str(group_index)]
        fields["size"], fields["has_targets"] = header
        fields["values"] = values
    record_header = record.update, record.example, len(ticks), len(group_headers)
    return np.array(record_header, _BINARY_DTYPES.integer).tobytes() + ticks.tobytes()


def encode_text_record(record: OutputRecord) -> bytes:
    """Return `record` in the text format, with six significant digits and `-` for NaN."""
    group_headers, tick_count = _get_group_headers(record), len(record.events)
    tick_template = "".join(
        f"{size} {has_targets:d}\n" + ("%g %g\n" if has_targets else "%g\n") * size
        for size, has_targets in group_headers
    )
    values = np.hstack([group.reshape(tick_count, -1) for group in record.groups]).tolist()
    parts = [f"{record.update} {record.example}\n{tick_count} {len(group_headers)}\n"]
    for tick, event in enumerate(record.events.tolist()):
        parts += f"{tick} {event}\n", tick_template % tuple(values[tick])
    return "".join(parts).replace("nan", "-").encode()


def read_output_records(path: FilePath, encoding: str) -> Iterator[OutputRecord]:
    """Iterate over the records of a text or binary output file."""
    data = read_file_bytes(path)
    # The format has no magic number, but a binary file's first tick index, 0, is at this offset.
    if data[16:20] == bytes(4):
        return _RecordReader(
            np.frombuffer(data, np.uint8),
            _BINARY_DTYPES,
            lambda offset, message: FileError(f"{os.fspath(path)}, byte {offset}: {message}"),
        ).iterate_records()
    parser = NumberParser(decode_text(data, path, encoding), path)
    return _RecordReader(
        parser.values.view(np.uint8),
        _TEXT_DTYPES,
        lambda offset, message: parser.make_error(offset // parser.values.itemsize, message),
    ).iterate_records()


def _get_group_headers(record: OutputRecord) -> tuple[_GroupHeader, ...]:
    return tuple(_GroupHeader(group.shape[1], group.shape[2] == 2) for group in record.groups)


@functools.lru_cache(16)
def _build_tick_dtype(dtypes: _FieldDtypes, group_headers: tuple[_GroupHeader, ...]) -> np.dtype:
    """Return the structured dtype of one tick. A group's field name is its index."""
    fields: list[tuple[str, DTypeLike]] = [("tick", dtypes.integer), ("event", dtypes.integer)]
    for group_index, header in enumerate(group_headers):
        group_fields = [
            ("size", dtypes.integer),
            ("has_targets", dtypes.flag),
            ("values", dtypes.real, (header.size, header.values_per_unit)),
        ]
        fields.append((str(group_index), np.dtype(group_fields)))
    return np.dtype(fields)


class _RecordReader:
    """Decodes records from a uint8 `buffer`. `make_error` takes a byte offset and a message."""

    def __init__(
        self, buffer: np.ndarray, dtypes: _FieldDtypes, make_error: Callable[[int, str], FileError]
    ) -> None:
        self._buffer = buffer
        self._dtypes = dtypes
        self._make_error = make_error
        self._offset = 0

    def iterate_records(self) -> Iterator[OutputRecord]:
        yield self._read_record()  # A file without records is an error.
        while self._offset < len(self._buffer):
            yield self._read_record()

    def _read_record(self) -> OutputRecord:
        update = self._read_integer("an update count")
        example = self._read_integer("an example index")
        tick_count = self._read_integer("a tick count", minimum=1)
        group_count = self._read_integer("a group count")
        start_offset = self._offset
        group_headers = self._peek_group_headers(group_count)
        ticks = self._read_array(_build_tick_dtype(self._dtypes, group_headers), tick_count)
        groups = [ticks[str(group_index)] for group_index in range(group_count)]

        is_valid = ticks["tick"] == np.arange(tick_count)
        is_valid &= _is_integer_in_range(ticks["event"], -1, _MAX_INT32)
        for fields, (size, has_targets) in zip(groups, group_headers, strict=True):
            is_valid &= (fields["size"] == size) & (fields["has_targets"] == has_targets)
        for tick in np.flatnonzero(~is_valid)[:1].tolist():
            raise self._make_error(
                start_offset + tick * ticks.itemsize,
                f"Expected tick {tick} of example {example}, with its event and groups of "
                f"{[header.size for header in group_headers]} units: the file is corrupt.",
            )
        with np.errstate(over="ignore"):
            values = [fields["values"].astype(np.float32) for fields in groups]
        return OutputRecord(update, example, ticks["event"].astype(np.int32), values)

    def _peek_group_headers(self, group_count: int) -> tuple[_GroupHeader, ...]:
        """Return the group headers of the next tick, without advancing the offset."""
        start_offset = self._offset
        self._read_array(self._dtypes.integer, 2)  # The tick and event indices.
        group_headers = []
        for _ in range(group_count):
            size = self._read_integer("a group size", minimum=1)
            flag = self._read_integer(
                "0 or 1, for whether there are targets", maximum=1, dtype=self._dtypes.flag
            )
            header = _GroupHeader(size, has_targets=bool(flag))
            self._read_array(self._dtypes.real, size * header.values_per_unit)
            group_headers.append(header)
        self._offset = start_offset
        return tuple(group_headers)

    def _read_integer(
        self,
        description: str,
        minimum: int = 0,
        maximum: int = _MAX_INT32,
        dtype: str | None = None,
    ) -> int:
        offset = self._offset
        value = self._read_array(dtype or self._dtypes.integer, 1)[0]
        if not _is_integer_in_range(value, minimum, maximum):
            raise self._make_error(
                offset,
                f"Expected {description}, got {value:g}: the file is corrupt or not an output "
                "file.",
            )
        return int(value)

    def _read_array(self, dtype: np.dtype | str, count: int) -> np.ndarray:
        start_offset = self._offset
        self._offset += count * np.dtype(dtype).itemsize
        if self._offset > len(self._buffer):
            raise self._make_error(
                len(self._buffer),
                "The file ends within its last example: it is truncated or corrupt.",
            )
        return self._buffer[start_offset : self._offset].view(dtype)


def _is_integer_in_range(values: np.ndarray, minimum: int, maximum: int) -> np.ndarray:
    return (values == np.floor(values)) & (minimum <= values) & (values <= maximum)
