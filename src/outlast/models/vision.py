"""A vision family: a text family, a tower that the worker runs, and how an image is laid out in a prompt."""

import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from outlast.common import checks
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.config import Config
from outlast.models.decoder import Decoder, Tower
from outlast.models.families import built_in_path
from outlast.models.family import Family, prefix_before


class Pixels(NamedTuple):
    """One pass of the tower."""

    values: NDArray[Any]  # from 0 to 255, as [..., channels, height, width]. The tower gets them normalized
    grid: tuple[int, int]  # the rows and columns of the tokens that they become


class VisionFamily(ABC):
    text_family: ClassVar[type[Family] | None] = None
    """By default the built-in one for the model_type of text_config."""
    vision_defaults: ClassVar[dict[str, Any]] = {}
    image_options: ClassVar[tuple[str, ...]] = ()
    """What mm_processor_kwargs may set."""
    image_processor: ClassVar[str | None] = None
    """A class of transformers. By default the one that the checkpoint names."""
    placeholder_text: ClassVar[str] = "{}"
    """What a chat template writes for an image, around the placeholder token."""
    tower_part: ClassVar[str | None] = None
    """Of its tensors' names. A checkpoint without it, or without vision_config, then runs as its text model."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.config = source, Config(source.config)
        self.vision_config = Config(source.config.get("vision_config") or {}, self.vision_defaults)
        text_type = (source.config.get("text_config") or {}).get("model_type", "llama")
        self.text: Family = (self.text_family or pkgutil.resolve_name(built_in_path(text_type)))(source)

    @functools.cached_property
    def placeholder_id(self) -> int:
        named = self.config.get("image_token_id", self.config.get("image_token_index"))
        return checks.integer("image_token_id in config.json", named, 0)

    def has_tower(self) -> bool:
        if not self.tower_part:
            return True
        is_stored = self.source.is_dummy or any(self.tower_part in name for name in self.source.tensors)
        return is_stored and bool(self.config.get("vision_config"))

    def describe(self) -> Decoder:
        return replace(self.text.describe(), tower=self.tower())

    def prefix_before(self, part: str) -> str:
        """What precedes `part` in the checkpoint's names."""
        return prefix_before(self.source, part, "")

    @abstractmethod
    def tower(self) -> Tower: ...

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        """Checks mm_processor_kwargs, and turns them into arguments of transformers' image processor."""
        return dict(options)

    @abstractmethod
    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> Sequence[str | Pixels]:
        """What takes the place of one placeholder. `process` runs the image processor on its image."""
