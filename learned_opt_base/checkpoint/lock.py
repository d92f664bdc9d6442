"""The lock that lets one save at a time write in a folder."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

LOCK = "learned_opt_base.lock"

# Some cluster file systems are mounted without locks. Saving there has to work all the same.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def busy(path: os.PathLike[str]) -> BlockingIOError:
    return BlockingIOError(
        f"Cannot save to {path}: another save is writing there. Give each job a path of its own."
    )


@contextlib.contextmanager
def locked(folder: Path, path: os.PathLike[str]) -> Iterator[None]:
    """Creates and holds `folder`, or raises that `path` is busy. The folder may be renamed.

    The kernel ends the lock with its process, so the file that a killed save leaves stops nobody.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, directory := os.open(folder, os.O_RDONLY))
            file = stack.enter_context((folder / LOCK).open("a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have deleted or moved the file after it was opened here.
            if not os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise busy(path) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(LOCK, dir_fd=directory)
