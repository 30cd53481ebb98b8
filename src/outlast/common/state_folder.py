"""The folder that `state_dir` names. One process uses it at a time, and only its owner can read what is in it."""

import fcntl
import os
import stat
import threading
import weakref
from pathlib import Path

from outlast.common.errors import InvalidInputError

_open: weakref.WeakValueDictionary[Path, "StateFolder"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class StateFolder:
    """Holds the folder's lock until it is garbage collected, or the process ends in any way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(path / "outlast.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, lock)
            # A forked child does not inherit this kind of lock, so it cannot keep the next server out.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInputError(f"Another Outlast is using the state folder {path}.", "state_dir") from None
        except OSError as error:
            raise self._unusable(error) from None

    def room(self, name: str) -> Path:
        """Returns a private subfolder. The folder itself keeps its mode, since it may be a mount or have other uses."""
        path = self.path / name
        try:
            path.mkdir(0o700, exist_ok=True)
            found = path.lstat()
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                raise InvalidInputError(f"{path} is a link, or belongs to another user.", "state_dir")
            path.chmod(0o700)
        except OSError as error:
            raise self._unusable(error) from None
        return path

    def _unusable(self, error: OSError) -> InvalidInputError:
        return InvalidInputError(f"The state folder {self.path} cannot be used: {error.strerror}.", "state_dir")


def open_state_folder(given: str | os.PathLike[str]) -> StateFolder:
    """A server and its engines share one `StateFolder`."""
    path = Path(given).expanduser().resolve()
    with _opening:
        return _open.get(path) or _open.setdefault(path, StateFolder(path))
