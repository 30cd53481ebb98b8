"""The base of vision-language families: a text family, a vision encoder, and an image's layout in the prompt."""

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
    """The input of one vision encoder pass."""

    values: NDArray[Any]  # 0 to 255, as [..., channels, height, width]. The encoder gets them normalized
    grid: tuple[int, int]  # the rows and columns of the tokens that they become
    token_ids: Sequence[int] = ()  # what the prompt shows for those tokens, if it is not one token repeated


def longest_edge(size: object, least: int, most: int) -> dict[str, int]:
    """Checks the `size` of mm_processor_kwargs, for image processors that bound an image's longer side."""
    if list(given := checks.mapping("size", size)) != ["longest_edge"]:
        checks.refuse("size", "an object with longest_edge alone", given)
    return {"longest_edge": checks.integer("size.longest_edge", given["longest_edge"], least, most)}


class VisionFamily(ABC):
    text_family: ClassVar[type[Family] | None] = None
    """The text model's family. By default the built-in family for text_config's model_type."""
    vision_defaults: ClassVar[dict[str, Any]] = {}
    image_options: ClassVar[tuple[str, ...]] = ()
    """The keys that mm_processor_kwargs may set."""
    image_processor: ClassVar[str | None] = None
    """The name of transformers' image processor class. By default the class that the checkpoint names."""
    needs_processor_config: ClassVar[bool] = True
    """If False, a checkpoint without a config for `image_processor` gets that class's defaults."""
    placeholder_text: ClassVar[str] = "{}"
    """What a chat template writes for an image, around the placeholder token."""
    tower_part: ClassVar[str | None] = None
    """A substring of the vision encoder's tensor names. Without such tensors or a vision_config, only text runs."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.config = source, Config(source.config)
        self.vision_config = Config(source.config.get("vision_config") or {}, self.vision_defaults)
        text_type = (source.config.get("text_config") or {}).get("model_type", "llama")
        self.text: Family = (self.text_family or pkgutil.resolve_name(built_in_path(text_type)))(source)

    @functools.cached_property
    def placeholder_id(self) -> int:
        """The token that stands for an image in a prompt."""
        return self.token_id("image_token")

    @property
    def feature_token_id(self) -> int:
        """The token that stands for each of an image's features, once the placeholder is expanded."""
        return self.placeholder_id

    def token_id(self, name: str, default: int | None = None) -> int:
        named = self.config.get(f"{name}_id", self.config.get(f"{name}_index", default))
        return checks.integer(f"{name}_id in config.json", named, 0)

    def assumed_tokens(self) -> dict[str, int]:
        """The ids that the vision encoder takes some tokens to have. The tokenizer must agree."""
        return {}

    def has_tower(self) -> bool:
        if not self.tower_part:
            return True
        is_stored = self.source.is_dummy or any(self.tower_part in name for name in self.source.tensors)
        return is_stored and bool(self.config.get("vision_config"))

    def describe(self) -> Decoder:
        return replace(self.text.describe(), tower=self.tower())

    def prefix_before(self, part: str) -> str:
        """Finds the prefix before `part` in the checkpoint's tensor names."""
        return prefix_before(self.source, part, "")

    @abstractmethod
    def tower(self) -> Tower: ...

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        """Checks mm_processor_kwargs, and turns them into arguments of transformers' image processor."""
        return dict(options)

    @abstractmethod
    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> Sequence[str | Pixels]:
        """Returns the text and pixels that replace one placeholder. `process` runs the image processor on the image."""
