"""The errors that reach callers."""

from typing import Any


class OutlastError(Exception):
    outputs: list[Any] | None = None
    """From a call with several prompts that had begun to run: each result, with None for those that failed."""


class InvalidInputError(OutlastError, ValueError):
    """A prompt, parameter or engine argument cannot be served. `parameter` names it, where one is at fault."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class EngineGenerateError(OutlastError, RuntimeError):
    """One request failed while it ran. The engine and the other requests go on."""

    @classmethod
    def caused_by(cls, cause: BaseException, what: str) -> "EngineGenerateError":
        error = cls(f"{what}: {cause!r}")
        error.__cause__ = cause
        return error


class EngineDeadError(OutlastError, RuntimeError):
    """The engine is shut down, or no worker can start. In the second case it keeps trying."""


class OutputError(OutlastError, OSError):
    """A batch job could not write its output. It can be resumed."""
