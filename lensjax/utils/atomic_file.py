"""Atomic replacement of files, so that a crash or a full disk never leaves a partial file."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lensjax.utils.types import FilePath


@contextlib.contextmanager
def open_atomic(path: FilePath, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block ends without an exception.

    A read-only file raises `PermissionError`. Without `overwrite`, an existing file raises
    `FileExistsError`.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device is written directly. A directory raises IsADirectoryError.
        with open(path, "wb") as stream:
            yield stream
        return
    target_path = Path(os.path.realpath(path))  # A symbolic link is preserved.
    if target_path.exists() and _is_read_only(target_path):
        # A rename would ignore the file's permissions.
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
    target_path.parent.mkdir(parents=True, exist_ok=True)
    # Unlike the tempfile module, `open` applies the umask.
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary_path, "xb") as stream:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if overwrite or not _try_link(temporary_path, target_path):
            os.replace(temporary_path, target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_read_only(path: Path) -> bool:
    """The mode is checked too, because the superuser has access to every file."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def _try_link(source: Path, target: Path) -> bool:
    """Create `target` atomically, or return False if the file system has no hard links."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True
