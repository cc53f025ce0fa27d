"""Detection of the text file that Git LFS leaves in place of a large one."""

import os
from io import BufferedReader

from lensjax.utils.types import FilePath

_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"


def describe_git_lfs_pointer(path: FilePath, stream: BufferedReader) -> str | None:
    """Return an error message if `stream`, the opened `path`, is a pointer."""
    if not stream.peek().startswith(_POINTER_PREFIX):
        return None
    return (
        f"{os.fspath(path)} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
        "repository, or download the file."
    )
