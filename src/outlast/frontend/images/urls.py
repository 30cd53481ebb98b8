"""The limits on an image that is named by URL."""

from dataclasses import dataclass
from pathlib import Path

from outlast.common.errors import InvalidInputError

MAX_BYTES = 32 << 20  # of one image


@dataclass(frozen=True, kw_only=True)
class Limits:
    local_folder: Path | None = None
    domains: tuple[str, ...] = ()  # empty for any
    allows_private: bool = False
    timeout_s: float = 10.0


def refusal(url: object, why: str) -> InvalidInputError:
    shown = str(url) if len(str(url)) <= 100 else f"{str(url)[:100]}..."
    return InvalidInputError(f"The image at {shown!r} {why}.", "image_url")
