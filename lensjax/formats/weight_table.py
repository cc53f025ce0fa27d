"""Encode and decode the `[link, value]` table of a weight file, independently of any network."""

import os
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from lensjax.formats.files import FileError, decode_text, read_file_bytes
from lensjax.formats.numbers import NumberParser
from lensjax.utils.types import FilePath

_COLUMN_NAMES = ("weight", "last weight change", "learning rate")
MAX_VALUES_PER_LINK = len(_COLUMN_NAMES)

_MAGIC_NUMBER = 0x55555556
_HEADER = struct.Struct(">4i")  # Magic number, link count, values per link, update count.
_LEGACY_MAGIC_NUMBER = 0x55555555
_LEGACY_HEADER = struct.Struct(">3i")  # Magic number, link count, bytes per link.
_FLOAT_DTYPE = np.dtype(">f4")


class _ParsedFile(NamedTuple):
    """The header fields and the flat values of a file, before validation."""

    link_count: int
    values_per_link: float  # Fractional if a legacy header's byte count is invalid.
    values: np.ndarray
    total_updates: int | None = None


def read_weight_table(path: FilePath, encoding: str) -> tuple[np.ndarray, int | None]:
    """Return the float32 `[link, value]` table, and the update count if the file has one."""
    data, filename = read_file_bytes(path), os.fspath(path)
    if int.from_bytes(data[:4]) in (_MAGIC_NUMBER, _LEGACY_MAGIC_NUMBER):
        parsed_file = _parse_binary(data, filename)
    else:
        parsed_file = _parse_text(NumberParser(decode_text(data, path, encoding), path))
    link_count, values_per_link, values, total_updates = parsed_file
    if values_per_link not in range(1, MAX_VALUES_PER_LINK + 1):
        raise FileError(
            f"{filename} declares {values_per_link:g} values per link, but must have 1, 2 or 3."
        )
    expected_count = link_count * int(values_per_link)
    if len(values) != expected_count:
        raise FileError(
            f"{filename} declares {link_count:,} links with {expected_count:,} values in total, "
            f"but contains {len(values):,}: it is truncated, corrupt or not a weight file."
        )
    with np.errstate(over="ignore"):
        table = values.astype(np.float32).reshape(link_count, int(values_per_link))
    for link_index, column in np.argwhere(~np.isfinite(table))[:1]:
        raise FileError(
            f"{filename}, link {link_index}: The {_COLUMN_NAMES[column]} is "
            f"{table[link_index, column]}, but must be finite."
        )
    # LENS also ignores a negative update count.
    return table, None if total_updates is None or total_updates < 0 else total_updates


def write_weight_table(
    stream: BinaryIO, table: np.ndarray, total_updates: int, binary: bool
) -> None:
    """Write a header and the float32 `[link, value]` table to `stream`."""
    for link_index, column in np.argwhere(~np.isfinite(table))[:1]:
        raise ValueError(
            f"A weight file cannot store NaN or infinity, but the {_COLUMN_NAMES[column]} of link "
            f"{link_index} is {table[link_index, column]} in float32."
        )
    header = _MAGIC_NUMBER, *table.shape, total_updates
    if binary:
        stream.write(_HEADER.pack(*header) + table.astype(_FLOAT_DTYPE).tobytes())
    else:
        np.savetxt(stream, header, "%d")
        np.savetxt(stream, table, "%.9g")  # Nine digits preserve a float32. LENS writes six.


def _parse_binary(data: bytes, filename: str) -> _ParsedFile:
    header = _HEADER if int.from_bytes(data[:4]) == _MAGIC_NUMBER else _LEGACY_HEADER
    if len(data) < header.size or len(data) % _FLOAT_DTYPE.itemsize:
        raise FileError(
            f"{filename} ends within its header or a value: it is truncated or corrupt."
        )
    values = np.frombuffer(data, _FLOAT_DTYPE, offset=header.size)
    if header is _LEGACY_HEADER:
        _, link_count, bytes_per_link = header.unpack_from(data)
        return _ParsedFile(link_count, bytes_per_link / _FLOAT_DTYPE.itemsize, values)
    _, link_count, values_per_link, total_updates = header.unpack_from(data)
    return _ParsedFile(link_count, values_per_link, values, total_updates)


def _parse_text(parser: NumberParser) -> _ParsedFile:
    first_field = parser.get_integer(0, "a weight file's header")
    if first_field == _MAGIC_NUMBER:
        return _ParsedFile(
            link_count=parser.get_integer(1, "the number of links"),
            values_per_link=parser.get_integer(2, "the number of values per link"),
            total_updates=parser.get_integer(3, "the number of updates"),
            values=parser.values[4:],
        )
    # A legacy header is the link count, optionally after the negated number of values per link.
    if first_field < 0:
        link_count = parser.get_integer(1, "the number of links")
        return _ParsedFile(link_count, values_per_link=-first_field, values=parser.values[2:])
    return _ParsedFile(link_count=first_field, values_per_link=1, values=parser.values[1:])
