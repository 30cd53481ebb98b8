"""The forms that a prompt takes in vLLM's interface."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

from outlast.common import checks
from outlast.frontend.request import Prompt


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    token_type_ids: NotRequired[list[int]]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


def prompt_of(given: PromptType, **more: Any) -> Prompt:
    """Converts a vLLM prompt, checking only its form. A list of ids is copied, since the caller may reuse it."""
    fields: Any = given if isinstance(given, Mapping) else {}
    if isinstance(given, str | list | tuple):
        fields = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if fields.get("prompt_embeds") is not None:
        checks.unsupported("prompt_embeds", "prompt embeddings")
    text, ids, options = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("mm_processor_kwargs")
    if not isinstance(text, str) and (text is not None or ids is None):
        checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
    return Prompt(
        text,
        None if ids is None else checks.listed("prompt_token_ids", ids),
        cache_salt=fields.get("cache_salt"),
        token_type_ids=fields.get("token_type_ids"),
        images=_images_in(fields.get("multi_modal_data")),
        image_options=checks.mapping("mm_processor_kwargs", options) if options else None,
        **more,
    )


def gather_prompt(prompt: Any, inputs: Any, prompt_token_ids: Any, multi_modal_data: Any = None) -> Any:
    """Merges the arguments that different vLLM versions use for the prompt into one prompt."""
    if prompt_token_ids is None and multi_modal_data is None:
        return inputs if prompt is None else prompt
    return {"prompt": prompt, "prompt_token_ids": prompt_token_ids, "multi_modal_data": multi_modal_data}


def _images_in(data: object) -> Sequence[Any]:
    if data is None:
        return ()
    media = checks.mapping("multi_modal_data", data)
    images = media.pop("image", None)
    for kind, given in media.items():
        if given is not None and not (isinstance(given, list | tuple) and not given):
            checks.unsupported(f"multi_modal_data[{kind!r}]", "video, audio or other input than 'image'")
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return list(images)
    return () if images is None else [images]
