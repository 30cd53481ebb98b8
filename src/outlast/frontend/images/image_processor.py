"""Preprocesses images into tiles for the vision encoder, and expands their placeholder tokens."""

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np
from msgspec.structs import replace

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.sequence_params import Tile
from outlast.common.logs import warn_ignored, warn_once
from outlast.frontend.hub.model_files import ModelFiles
from outlast.frontend.images.decoding import file_bytes, open_image
from outlast.frontend.images.gemma4 import Gemma4ImageProcessor
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.transformers_import import import_transformers
from outlast.frontend.tokenization.truncation import refuse_length
from outlast.models.vision import Pixels, VisionFamily

SMALLER_IMAGES = ", or make its images smaller with mm_processor_kwargs"
_CACHE_BYTES = 64 << 20
_IGNORED_OPTIONS = ("use_fast", "fps", "nframes", "do_sample_frames")
_OWN_PROCESSORS: dict[str, Any] = {"Gemma4ImageProcessor": Gemma4ImageProcessor}
_ANY_SIZE = {"min_pixels": 1, "max_pixels": 1 << 24}  # within these an image is only rounded to whole tokens


@dataclass(frozen=True)
class Layout:
    """A preprocessed image: its token ids, and its tiles with positions relative to its first token."""

    token_ids: list[int]
    tiles: list[Tile]

    @property
    def size_bytes(self) -> int:
        return sum(len(tile.pixels) + 1024 for tile in self.tiles)


class ImageProcessor:
    def __init__(
        self, family: VisionFamily, files: ModelFiles, tokenizer: Tokenizer, options: Mapping[str, Any], max_images: int
    ) -> None:
        self._family, self._tokenizer, self._options, self._max_images = family, tokenizer, options, max_images
        self._processor = processor = _load_processor(files, family)
        self._layouts = cachetools.LRUCache[object, Layout](_CACHE_BYTES, lambda layout: layout.size_bytes)
        self._lock = threading.Lock()
        self.placeholder = tokenizer.piece(family.placeholder_id)
        self.placeholder_text = family.placeholder_text.format(self.placeholder)
        if not self.placeholder:
            raise InvalidInputError(f"The tokenizer lacks the image token {family.placeholder_id}.", "tokenizer")
        for piece, token_id in family.assumed_tokens().items():
            if (actual := tokenizer.piece_id(piece)) != token_id:
                raise InvalidInputError(
                    f"The tokenizer has {piece} as {actual}, and the model's config as {token_id}.", "tokenizer"
                )
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        factors = 1 / np.broadcast_to(deviation, 3)
        self._scales = tuple((factors * (processor.rescale_factor if processor.do_rescale else 1)).tolist())
        self._offsets = tuple((-factors * mean).tolist())
        self._arguments(None)  # a bad default fails the start, and not every request

    def check_count(self, images: int) -> None:
        if images > self._max_images:
            raise InvalidInputError(
                f"The prompt has {images} images, and limit_mm_per_prompt allows {self._max_images}.", "image"
            )

    def check(self, images: int, options: Mapping[str, Any] | None, token_ids: Sequence[int]) -> None:
        """Checks all that can be checked without opening the images."""
        self.check_count(images)
        if images:
            self._arguments(options)
        if images > (found := token_ids.count(self._family.placeholder_id)):
            raise InvalidInputError(
                f"The prompt has {images} images and {found} placeholders: write "
                f"{self.placeholder_text} for each image.",
                "prompt",
            )

    def lay_out(
        self, images: Sequence[Any], options: Mapping[str, Any] | None, cache_salt: bytes, max_model_len: int
    ) -> list[Layout]:
        """Decodes and preprocesses each image, unless it is cached under the same salt."""
        layouts: list[Layout] = []
        for number, image in enumerate(images, 1):
            try:
                layouts.append(self._layout(image, self._arguments(options), cache_salt))
            except InvalidInputError as error:
                if len(images) == 1:
                    raise
                raise InvalidInputError(f"Image {number} of {len(images)}: {error}", error.parameter) from None
            if (tokens := sum(len(layout.token_ids) for layout in layouts)) > max_model_len:
                refuse_length(f"at least {tokens}", max_model_len, SMALLER_IMAGES)
        return layouts

    def expand(self, token_ids: list[int], layouts: Sequence[Layout]) -> tuple[list[int], tuple[Tile, ...]]:
        """Expands one placeholder per image, in order, and positions the tiles. Surplus placeholders are kept."""
        if tiles := _already_expanded(token_ids, self._family.feature_token_id, layouts):
            return token_ids, tiles
        places = _places_of(self._family.placeholder_id, token_ids)
        if len(places) > len(layouts):
            warn_once("A prompt has more image placeholders than images. The last ones are read as plain tokens.")
        expanded: list[int] = []
        placed: list[Tile] = []
        copied = 0
        for at, layout in zip(places, layouts, strict=False):
            self._append(expanded, token_ids[copied:at])
            self._append(expanded, layout.token_ids)
            start = len(expanded) - len(layout.token_ids)
            placed += [replace(tile, start=start + tile.start) for tile in layout.tiles]
            copied = at + 1
        self._append(expanded, token_ids[copied:])
        return expanded, tuple(placed)

    def _append(self, token_ids: list[int], more: list[int]) -> None:
        """Line breaks that meet are tokenized together, since transformers expands a placeholder in the text."""
        seam = [self._tokenizer.token_bytes(token_id) for token_id in token_ids[-1:] + more[:1]]
        if [set(each) for each in seam] == 2 * [set(b"\n")]:
            token_ids[-1:], more = self._tokenizer.encode_continuation(b"".join(seam).decode()), more[1:]
        token_ids += more

    def _arguments(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        merged = {**self._options, **checks.mapping("mm_processor_kwargs", given)}
        options = {name: value for name, value in merged.items() if value is not None}
        if not checks.one_of("do_resize", options.pop("do_resize", True), (True, False)):
            # The caller has sized the image already, and the model's own bounds would size it again.
            options |= _ANY_SIZE if _ANY_SIZE.keys() <= set(self._family.image_options) else {"do_resize": False}
        for name in [name for name in options if name not in self._family.image_options]:
            if name not in _IGNORED_OPTIONS:
                allowed = ", ".join(self._family.image_options) or "nothing"
                checks.refuse("mm_processor_kwargs", f"among what this model takes ({allowed})", name)
            warn_ignored(f"mm_processor_kwargs.{name}")
            del options[name]
        return self._family.processor_arguments(options, self._processor)

    def _layout(self, source: object, arguments: Mapping[str, Any], cache_salt: bytes) -> Layout:
        data = file_bytes(source)
        image = open_image(source) if data is None else None
        content = image and image.size, hashlib.sha256(image.tobytes() if image else data or b"").digest()
        key = content, repr(arguments), cache_salt
        with self._lock:
            layout = self._layouts.get(key)
        if not layout:
            layout = self._process(image or open_image(data), arguments)
            with self._lock, contextlib.suppress(ValueError):  # it is larger than the cache
                self._layouts[key] = layout
        return layout

    def _process(self, image: Any, arguments: Mapping[str, Any]) -> Layout:
        def process(**more: Any) -> Any:
            plain = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
            return self._processor(images=[image], **plain, **{**arguments, **more})  # bytes are a quarter of floats

        layout = Layout([], [])
        for is_text, pieces in itertools.groupby(self._family.lay_out(process), lambda piece: isinstance(piece, str)):
            if is_text:
                layout.token_ids.extend(self._tokenizer.encode_continuation("".join(map(str, pieces))))
                continue
            for piece in pieces:
                assert isinstance(piece, Pixels)
                layout.tiles.append(tile := self._tile(piece, len(layout.token_ids)))
                layout.token_ids.extend(piece.token_ids or [self._family.feature_token_id] * (tile.end - tile.start))
        return layout

    def _tile(self, piece: Pixels, start: int) -> Tile:
        values, grid = np.asarray(piece.values).astype(np.uint8, copy=False), (int(piece.grid[0]), int(piece.grid[1]))
        pixels, digest = values.tobytes(), hashlib.sha256(repr((grid, values.shape)).encode())
        digest.update(pixels)
        return Tile(
            start=start,
            grid=grid,
            pixels=pixels,
            shape=values.shape,
            scales=self._scales,
            offsets=self._offsets,
            digest=digest.digest(),
        )


def _places_of(wanted: int, token_ids: list[int]) -> list[int]:
    return [at for at, token_id in enumerate(token_ids) if token_id == wanted]


def _already_expanded(token_ids: list[int], feature_token_id: int, layouts: Sequence[Layout]) -> tuple[Tile, ...]:
    """Positions the tiles if the placeholders are already expanded, as transformers' processors write them."""
    if len(places := _places_of(feature_token_id, token_ids)) <= len(layouts):
        return ()
    tiles, used = [], 0
    for layout in layouts:
        for tile in layout.tiles:
            own = layout.token_ids[tile.start : tile.end]
            if used == len(places) or token_ids[places[used] : places[used] + len(own)] != own:
                return ()
            tiles.append(replace(tile, start=places[used]))
            used += own.count(feature_token_id)
    return tuple(tiles) if used == len(places) else ()


def _load_processor(files: ModelFiles, family: VisionFamily) -> Any:
    """Loads the PIL image processor, which needs no PyTorch and gives the same pixels on every machine."""
    transformers = import_transformers()
    on_pil: dict[str, Any] = {"use_fast": False} if transformers.__version__.startswith("4.") else {"backend": "pil"}
    folder, config = files.folder, files.image_processor_config
    try:
        if name := family.image_processor or (config["image_processor_type"] if config else None):
            kind = _OWN_PROCESSORS.get(name) or getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
            if not (config or family.needs_processor_config or any(folder.glob("*processor_config.json"))):
                return kind()  # a fine-tune for text is often saved without one
            return kind.from_dict(dict(config)) if config else kind.from_pretrained(folder)
        auto: Any = transformers.AutoImageProcessor
        return auto.from_pretrained(str(folder), trust_remote_code=False, **on_pil)
    except Exception as error:  # transformers and json raise different exceptions
        raise InvalidInputError(f"The image processor in {folder} cannot be loaded: {error}", "model") from error
