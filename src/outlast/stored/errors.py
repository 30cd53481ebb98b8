"""What can go wrong with stored entries."""

from outlast.protocols.errors import StatusError, error_body


class MissingError(StatusError):
    """Says the same of an entry that never was, one that is gone, and another key's."""

    def __init__(self, kind: str, entry_id: str, parameter: str | None = None) -> None:
        message = f"No {kind} has the id {entry_id[:100]!r}. It may have been deleted, have expired, or not be stored."
        super().__init__(404, message, parameter)


class FullError(StatusError):
    def __init__(self, limit: int) -> None:
        message = f"The server stores at most {limit:,} bytes (--max-stored-bytes). Delete some files or responses."
        super().__init__(507, message)


class DiskError(StatusError):
    """Nothing of the operation was stored, and it may succeed later."""

    def __init__(self, cause: Exception | str) -> None:
        super().__init__(507, f"The state folder cannot be used just now: {cause}.")


class DamagedError(StatusError):
    def __init__(self, what: str) -> None:
        super().__init__(500, f"{what} in the state folder is damaged.")


def may_pass(error: Exception) -> bool:
    """Whether work that has been accepted should wait and try again."""
    return isinstance(error, DiskError) or error_body(error)["code"] == 503
