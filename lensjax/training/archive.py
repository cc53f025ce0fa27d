"""An .npz archive with a JSON header and nested dicts of arrays. It never uses pickle."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from lensjax.utils.git_lfs import describe_git_lfs_pointer
from lensjax.utils.types import FilePath, PyTree

FORMAT_NAME, FORMAT_VERSION = "lensjax", 2
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error),
    *(KeyError, ValueError, TypeError, EOFError, OSError, RuntimeError),
)


class Archive(NamedTuple):
    header: dict[str, PyTree]
    arrays: dict[str, PyTree]


def write_archive(stream: BinaryIO, archive: Archive) -> None:
    entries = dict(_flatten_arrays(archive.arrays, ()))
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION} | archive.header
    header_text = json.dumps(header | {"entries": list(entries)})
    np.savez(stream, allow_pickle=False, header=np.array(header_text), **entries)


def read_archive(path: FilePath) -> Archive:
    with open(path, "rb") as stream:
        if problem := describe_git_lfs_pointer(path, stream):
            raise ValueError(problem)
        try:
            header, entries = _read_entries(stream)
        except _CORRUPTION_ERRORS as error:
            raise ValueError(
                f"{path} is not a complete lensjax file: it is truncated, damaged or of another "
                "kind. For LENS's weight files, use lj.read_weights."
            ) from error
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {header['version']}, from a newer lensjax. Upgrade to read it."
        )
    arrays: dict[str, PyTree] = {}
    for name in header.get("entries", entries):  # Version 1 does not list its entries.
        if name not in entries:
            raise ValueError(f"{path} is incomplete: it lacks {name!r}.")
        *parent_keys, key = map(unquote, name.split("/"))
        node = arrays
        for parent_key in parent_keys:
            node = node.setdefault(parent_key, {})
        node[key] = entries[name]
    return Archive(header, arrays)


def _read_entries(stream: BinaryIO) -> tuple[dict[str, PyTree], dict[str, np.ndarray]]:
    """Unlike `np.load`, this distinguishes the entries `x` and `x.npy`."""
    with zipfile.ZipFile(stream) as archive:

        def read_entry(name: str) -> np.ndarray:
            with archive.open(f"{name}.npy") as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)

        # NumPy skips the checksum if corruption makes an array appear shorter.
        if corrupt_entry := archive.testzip():
            raise zipfile.BadZipFile(f"Bad checksum for {corrupt_entry}.")
        header = json.loads(str(read_entry("header")))
        if header["format"] != FORMAT_NAME:
            raise ValueError(f"Unknown format {header['format']!r}.")
        if header["version"] > FORMAT_VERSION:
            return header, {}
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        return header, {name: read_entry(name) for name in names}


def _flatten_arrays(node: PyTree, keys: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    """Tuples are stored like dicts with the keys 0, 1, ..., and None is omitted."""
    if isinstance(node, Mapping | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _flatten_arrays(child, (*keys, quote(str(key), safe=">#")))
    elif node is not None:
        array = np.asarray(node)
        is_extension_dtype = array.dtype.kind == "V"  # Such as bfloat16.
        yield "/".join(keys), array.astype(np.float32) if is_extension_dtype else array
