"""The errors that reach callers."""

from typing import Any


class OutlastError(Exception):
    outputs: list[Any] | None = None
    """For a multi-prompt call that had started: each prompt's result, or None if that prompt failed."""


class InvalidInputError(OutlastError, ValueError):
    """A prompt, parameter or engine argument is invalid. `parameter` names the one at fault, if known."""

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
    """The engine is shut down, or no worker can start. In the second case the engine keeps retrying."""


class OutputError(OutlastError, OSError):
    """A batch job could not write its output. The job can be resumed."""
