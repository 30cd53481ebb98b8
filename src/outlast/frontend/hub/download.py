"""The files of one commit that the download cache lacks, and the room that they need there."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from outlast.common.errors import InvalidInputError
from outlast.common.logs import gib

ELSEWHERE = "free some disk space, or name another folder with --download-dir"


class Listing(NamedTuple):
    commit: str | None  # None if the Hub did not say
    names: list[str]


class RemoteFile(NamedTuple):
    size_bytes: int = 0  # 0 if the Hub did not say
    blob: str = ""  # its name in the download cache, which later commits share


@dataclass(frozen=True)
class Download:
    repository: str
    commit: str
    storage: Path  # the repository's folder in the download cache
    files: Mapping[str, RemoteFile]  # all that the commit has
    wanted: tuple[str, ...]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.wanted if not os.path.exists(self.storage / "snapshots" / self.commit / name)]

    @property
    def size_bytes(self) -> int:
        return sum(self.files[name].size_bytes for name in self.wanted)

    def of(self, names: Iterable[str]) -> "Download":
        return replace(self, wanted=tuple(name for name in names if name in self.files))

    def bytes_to_fetch(self, name: str) -> int:
        """Counts out what another commit or an interrupted download has left."""
        size_bytes, blob = self.files[name]
        copies = (self.storage / "blobs" / f"{blob}{suffix}" for suffix in ("", ".incomplete") if blob)
        return size_bytes - next((copy.stat().st_size for copy in copies if os.path.exists(copy)), 0)

    def lack_of_room(self) -> str | None:
        """Says so if the disk is too small. Some network file systems report no size at all."""
        folder = next(filter(os.path.exists, (self.storage, *self.storage.parents)))
        needed, disk = sum(map(self.bytes_to_fetch, self.missing)), shutil.disk_usage(folder)
        if not disk.total or needed <= disk.free:
            return None
        return f"The download needs {gib(needed)} of disk, and {self.storage.parent} has {gib(disk.free)} free"

    def require_room(self) -> None:
        if lack := self.lack_of_room():
            raise InvalidInputError(f"{self.repository} is not downloaded. {lack}: {ELSEWHERE}.", "model")


BeforeDownload: TypeAlias = Callable[[Download], None]  # which may refuse it
