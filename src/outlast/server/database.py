"""Opens the database of stored responses, files and batches, within the server's limits."""

from outlast.common.state_folder import StateFolder
from outlast.server.options import ServerOptions
from outlast.stored.database import Database
from outlast.stored.tables import Limits

_STORED_ON_DISK, _STORED_IN_MEMORY = 10 << 30, 256 << 20


def open_database(folder: StateFolder | None, options: ServerOptions) -> Database:
    limits = Limits(
        max_bytes=options.max_stored_bytes or (_STORED_ON_DISK if folder else _STORED_IN_MEMORY),
        retention_s=options.retention_days * 86400,
        keys=len(options.api_key or ()) or 1,
        evicts=not folder,
    )
    return Database(folder, limits)
