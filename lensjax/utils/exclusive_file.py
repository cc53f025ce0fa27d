"""A file that one writer replaces repeatedly, and that no other writer may replace meanwhile."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lensjax.utils.atomic_file import open_atomic

if sys.platform != "win32":
    import fcntl


class ConcurrentWriteError(Exception):
    """Another writer holds the file's lock, or has replaced the file."""


class ExclusiveFile:
    """Holds an OS lock on the file itself from the first write until `close`.

    Each new version is locked before it replaces the previous one. There is no lock file, and the
    lock ends with the process. Without OS locks, a conflict is detected at the next write.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._locks = path, contextlib.ExitStack()
        self._status, self._has_written = _get_status(path), False

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Like `open_atomic`, but raise `ConcurrentWriteError` if there is another writer."""
        if self._status and not self._has_written:
            with open(self._path, "r+b") as stream:
                _lock_stream(stream, self._locks)
        if (status := _get_status(self._path)) and not self._is_known_version(status):
            raise ConcurrentWriteError
        with contextlib.ExitStack() as locks:
            try:
                with open_atomic(self._path, overwrite=status is not None) as stream:
                    _lock_stream(stream, locks)
                    yield stream
            except FileExistsError:
                if self._path.exists():
                    raise ConcurrentWriteError from None
                raise
            self._status, self._has_written = _get_status(self._path), True
            self._locks.close()
            self._locks = locks.pop_all()

    def close(self) -> None:
        self._locks.close()

    def _is_known_version(self, status: os.stat_result) -> bool:
        if self._status is None or not os.path.samestat(status, self._status):
            return False
        # Until the file is held open, its inode can be reused by a later version.
        return self._has_written or status.st_mtime_ns == self._status.st_mtime_ns


def _get_status(path: Path) -> os.stat_result | None:
    return path.stat() if path.exists() else None


def _lock_stream(stream: BinaryIO, locks: contextlib.ExitStack) -> None:
    """Lock the file until `locks` is closed."""
    if sys.platform == "win32":  # A file that is open cannot be replaced.
        return
    descriptor = os.dup(stream.fileno())
    locks.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConcurrentWriteError from None
    except OSError:  # The file system has no locks.
        return
    # Closing the descriptor would not release a lock that a forked process has inherited.
    locks.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
