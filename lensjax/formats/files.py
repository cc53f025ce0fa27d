"""Read and write the bytes of LENS's files, any of which may be compressed."""

import bz2
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, cast

from lensjax.utils.atomic_file import open_atomic
from lensjax.utils.types import FilePath

DEFAULT_ENCODING = "utf-8"

# A small archive can expand to gigabytes, so its decompressed size is limited to
# BASE_SIZE_LIMIT + MAX_COMPRESSION_RATIO * compressed size.
BASE_SIZE_LIMIT = 2**28
MAX_COMPRESSION_RATIO = 20
_READ_CHUNK_SIZE = 2**22

_GIT_LFS_PREFIX = b"version https://git-lfs.github.com/spec/"
# A line that is not a comment, and that contains a byte escaped by "surrogateescape".
_UNDECODABLE_LINE = re.compile("^(?!#).*[\udc80-\udcff]", re.MULTILINE)


class FileError(ValueError):
    """A file is not valid in the expected format. The message gives the location and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "test.out")
        ...     path.touch()
        ...     lj.read_outputs(path)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lensjax.formats.files.FileError: ...test.out is empty.
    """


def find_file(path: FilePath) -> str:
    """Return `path`, with .gz or .bz2 appended if only that file exists, as LENS does."""
    candidates = [os.fspath(path) + suffix for suffix in ("", ".gz", ".bz2")]
    return next(filter(os.path.exists, candidates), candidates[0])


def read_file_bytes(path: FilePath) -> bytes:
    """Return the contents of a non-empty file, decompressed if its suffix is .gz or .bz2."""
    contents = io.BytesIO()
    size_limit = BASE_SIZE_LIMIT + MAX_COMPRESSION_RATIO * os.path.getsize(path)
    with open(path, "rb") as raw_stream, _wrap_compression(path, raw_stream, "rb") as stream:
        if raw_stream.peek().startswith(_GIT_LFS_PREFIX):
            raise FileError(
                f"{os.fspath(path)} is a Git LFS pointer, not the file itself. Run `git lfs pull` "
                "in its repository, or download the file."
            )
        try:
            while chunk := stream.read(_READ_CHUNK_SIZE):
                if contents.tell() + len(chunk) > size_limit:
                    raise FileError(
                        f"{os.fspath(path)} expands to more than {size_limit:,} bytes, the limit "
                        "for a compressed file of its size. If that is expected, decompress it "
                        "first."
                    )
                contents.write(chunk)
        except (EOFError, OSError, zlib.error) as error:
            if stream is raw_stream:
                raise
            raise FileError(
                f"{os.fspath(path)} is truncated, corrupt or not a {Path(path).suffix} file "
                f"({error}). If it is already decompressed, remove that suffix from its name."
            ) from None
    if not contents.tell():
        raise FileError(f"{os.fspath(path)} is empty.")
    return contents.getvalue()


@contextlib.contextmanager
def open_for_writing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a stream that atomically replaces `path`, compressed if its suffix is .gz or .bz2."""
    with open_atomic(path) as raw_stream, _wrap_compression(path, raw_stream, "wb") as stream:
        yield stream


def decode_text(data: bytes, path: FilePath, encoding: str = DEFAULT_ENCODING) -> str:
    """Decode `data` with universal newlines and no byte-order mark. Errors name `path`.

    A comment line may contain bytes that are not valid in `encoding`.
    """
    try:
        stream = io.TextIOWrapper(io.BytesIO(data), encoding, errors="surrogateescape")
        text = stream.read().removeprefix("\ufeff")
    except UnicodeError as error:  # Such as UTF-16 with an odd length.
        line_index = data.count(b"\n", 0, getattr(error, "start", 0))
    else:
        if text.isascii() or not (match := _UNDECODABLE_LINE.search(text)):
            return text
        line_index = text.count("\n", 0, match.start())
    raise FileError(f"{os.fspath(path)}, line {line_index + 1}: {format_encoding_error(encoding)}")


def format_encoding_error(encoding: str) -> str:
    """Return the error message for text that is not valid in `encoding`."""
    return (
        f"This is not {encoding} text. Save the file as UTF-8, or specify its encoding: "
        '`encoding="cp1252"` for Windows, or `encoding="utf-16"` for a spreadsheet\'s Unicode '
        "text. A compressed file's name must end in .gz or .bz2."
    )


def _wrap_compression(
    path: FilePath, stream: BinaryIO, mode: Literal["rb", "wb"]
) -> contextlib.AbstractContextManager[BinaryIO]:
    """Wrap `stream` in the codec that the suffix of `path` selects, if there is one."""
    match Path(path).suffix.lower():
        case ".gz":
            # Without a file name or timestamp in the header, the output is reproducible.
            codec = gzip.GzipFile(filename="", mode=mode, compresslevel=6, fileobj=stream, mtime=0)
            return cast(BinaryIO, codec)
        case ".bz2":
            return cast(BinaryIO, bz2.BZ2File(stream, mode))
        case _:
            return contextlib.nullcontext(stream)
