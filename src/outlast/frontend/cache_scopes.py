"""Each API key's part of the cache salt, which keeps its prefix cache apart and changes when that is reset."""

import hashlib
import os
import threading
import weakref
from collections.abc import Sequence

from outlast.common.errors import InvalidInputError
from outlast.common.files import sync_folder
from outlast.common.logs import logger
from outlast.common.state_folder import StateFolder

_RANDOM_BYTES = 16


class _StoredScopes:
    """A state folder's scopes, by the tenant's name. One that is lost is drawn anew, which costs only cache hits."""

    def __init__(self) -> None:
        self.known: dict[str, bytes] = {}
        self.lock = threading.Lock()


_stored: weakref.WeakKeyDictionary[StateFolder, _StoredScopes] = weakref.WeakKeyDictionary()  # shared by its models


class CacheScopes:
    """With a state folder, a tenant that has a name keeps its scope across restarts."""

    def __init__(self, folder: StateFolder | None) -> None:
        self._folder, self._stored = folder, _stored.setdefault(folder, _StoredScopes()) if folder else _StoredScopes()
        self._names = {0: "no-key"}
        self._fleeting: dict[int, bytes] = {}

    def name_tenants(self, names: Sequence[bytes | str]) -> None:
        for tenant, name in enumerate(names, 1):
            self._names[tenant] = hashlib.sha256(name.encode() if isinstance(name, str) else name).hexdigest()

    def of(self, tenant: int) -> bytes:
        if not self._folder:
            return self._fleeting.get(tenant) or tenant.to_bytes(8)
        if not (name := self._names.get(tenant)):  # its number may be another key's after a restart
            return self._fleeting.setdefault(tenant, os.urandom(_RANDOM_BYTES))
        if name not in self._stored.known:
            with self._stored.lock:
                if name not in self._stored.known and not self._read(self._folder, name):
                    self._renew(self._folder, name)
        return name.encode() + self._stored.known[name]

    def reset(self, tenant: int) -> bool:
        """Returns False if the old scope would be back after a restart."""
        if not (self._folder and (name := self._names.get(tenant))):
            self._fleeting[tenant] = os.urandom(_RANDOM_BYTES)
            return True
        with self._stored.lock:
            return self._renew(self._folder, name)

    def _read(self, folder: StateFolder, name: str) -> bool:
        try:
            value = (folder.path / "salts" / name).read_bytes()
        except OSError:
            return False
        if len(value) == _RANDOM_BYTES:
            self._stored.known[name] = value
        return name in self._stored.known

    def _renew(self, folder: StateFolder, name: str) -> bool:
        value = self._stored.known[name] = os.urandom(_RANDOM_BYTES)
        path = folder.path / "salts" / name
        try:
            path.unlink(missing_ok=True)  # which works on a full disk too
            sync_folder(folder.room("salts"))
            path.write_bytes(value)
        except (OSError, InvalidInputError) as error:
            logger.warning("The prefix cache's new salt cannot be stored, so it lasts until a restart: %s", error)
            return not (os.path.isfile(path) and os.path.getsize(path))
        return True
