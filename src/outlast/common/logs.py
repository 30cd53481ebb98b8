"""Outlast's logger. It writes to stderr, so a program's stdout stays its own."""

import functools
import logging
import os

logger = logging.getLogger("outlast")


@functools.cache
def configure_logging(logger_name: str = "outlast") -> None:
    """Sets a default level and handler, unless the application has configured its own."""
    target = logging.getLogger(logger_name)
    if target.level == logging.NOTSET:
        name = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
        target.setLevel(logging.getLevelNamesMapping().get(name, logging.INFO))
    if not target.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S"))
        target.addHandler(handler)
        target.propagate = False


@functools.cache
def warn_once(message: str) -> None:
    configure_logging()
    logger.warning(message)


def warn_ignored(name: str) -> None:
    warn_once(f"{name} is ignored: it has no meaning in Outlast.")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
