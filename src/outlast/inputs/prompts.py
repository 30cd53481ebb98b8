"""The forms that a prompt takes, and their way to checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, NotRequired, TypeAlias, TypedDict

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.thinking import Opening, Thinking
from outlast.inputs.tokenizer import Tokenizer

_CUT_MARGIN = 64  # tokens that may differ where a text was cut
_SHORT_TEXT = 200_000  # characters that take a fraction of a second
_CHUNK = 1 << 15  # characters. The tokenizer needs about 200 bytes for each.


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


@dataclass(slots=True)
class Prompt:
    """A prompt in any state: it has text, token ids or both."""

    text: str | None = None
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None
    images: Sequence[Any] = ()  # as the caller gave them
    image_options: Mapping[str, Any] | None = None
    cuts: Sequence[int] = ()  # places in the text, in order, inside control tokens that are to stay text
    lora_request: Any = None
    thinking: Thinking | None = None  # set by a caller that separates the reasoning from the answer
    opening: Opening | None = None  # of the reply, if the prompt is a conversation
    tenant: int = 0  # no cache may tell it, by being quick, what another has sent

    @classmethod
    def of(cls, given: "PromptType | Prompt", *, add_special_tokens: bool = True, lora_request: Any = None) -> "Prompt":
        """Cheap whatever the size: it copies a list of ids, which the caller may reuse, and checks only the form."""
        if isinstance(given, Prompt):
            return replace(given, lora_request=lora_request)
        fields: Any = given
        if isinstance(given, str | list | tuple):
            fields = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        if not isinstance(fields, Mapping):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        if fields.get("prompt_embeds") is not None:
            checks.unsupported("prompt_embeds", "prompt embeddings")
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str) and (text is not None or ids is None):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        token_ids = None if ids is None else checks.listed("prompt_token_ids", ids)
        images, options = _images_in(fields.get("multi_modal_data")), fields.get("mm_processor_kwargs")
        options = checks.mapping("mm_processor_kwargs", options) if options else None
        return cls(text, token_ids, add_special_tokens, fields.get("cache_salt"), images, options, (), lora_request)

    @property
    def size(self) -> int:
        """About its number of tokens, or more."""
        return len(self.text or "") if self.token_ids is None else len(self.token_ids)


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


def tokenize(
    prompt: Prompt, tokenizer: Tokenizer, max_model_len: int, keep: int | None, side: str | None = None
) -> Sequence[int]:
    """Cut to `keep` tokens if given; -1 is as many as the context holds. The left `side` is cut by default."""
    cuts_right, may_cut = side == "right", keep is not None and keep <= max_model_len
    limit = keep if keep and 0 < keep < max_model_len else max_model_len
    ids, prefix, suffix = prompt.token_ids, list[int](), list[int]()
    if ids is None:
        text = checks.text("prompt", prompt.text)
        start, end, at_least = _enough_text(text, tokenizer, limit, from_start=cuts_right)
        if at_least > limit and not may_cut:
            refuse_length(f"at least {at_least}", max_model_len)
        cuts = [cut - start for cut in prompt.cuts if start < cut < end]
        ids = tokenizer.encode(text[start:end], add_special_tokens=prompt.add_special_tokens, cuts=cuts)
        prefix, suffix = _frame(prompt, tokenizer) if len(ids) > limit else ([], [])
    if not ids:
        raise InvalidInputError("The prompt is empty.", "prompt")
    if len(ids) <= limit:
        return ids
    if not may_cut:
        refuse_length(str(len(ids)), max_model_len)
    if prompt.images:
        refuse_truncating_images()
    if len(prefix) + len(suffix) > limit:
        prefix, suffix = [], []
    if cuts_right:
        return [*ids[: limit - len(suffix)], *suffix]
    return [*prefix, *ids[len(ids) - limit + len(prefix) :]]


def _enough_text(text: str, tokenizer: Tokenizer, limit: int, *, from_start: bool) -> tuple[int, int, int]:
    """The bounds of an end of the text with more than `limit` tokens, or of all, and the least that it has.

    It is counted in chunks, since megabytes at once would take seconds and gigabytes.
    """
    at_least = 0
    for size in range(_CHUNK, len(text) if len(text) > _SHORT_TEXT else 0, _CHUNK):
        start = size - _CHUNK if from_start else len(text) - size
        at_least += len(tokenizer.encode(text[start : start + _CHUNK], add_special_tokens=False)) - _CUT_MARGIN
        if at_least > limit:
            return (0, size, at_least) if from_start else (start, len(text), at_least)
    return 0, len(text), at_least


def _frame(prompt: Prompt, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens around a text, which truncation keeps: many models write nonsense without their BOS."""
    prefix, suffix = (tokenizer.prefix_ids, tokenizer.suffix_ids) if prompt.add_special_tokens else ([], [])
    text, bos = prompt.text or "", tokenizer.public.bos_token
    # A chat template writes its own, unless that token begins every turn, as in SmolLM2.
    if not prefix and bos and text.startswith(bos) and (tokenizer.prefix_ids or text.count(bos) == 1):
        prefix = [tokenizer.public.bos_token_id]
    return prefix, suffix


def encode(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    """All of its text, however long."""
    return tokenizer.encode(prompt.text or "", add_special_tokens=prompt.add_special_tokens, cuts=prompt.cuts)


def refuse_truncating_images() -> NoReturn:
    raise InvalidInputError("truncate_prompt_tokens cannot cut a prompt that has images.", "truncate_prompt_tokens")


def refuse_length(length: str, max_model_len: int, other_way: str = "") -> NoReturn:
    """Clients know this error by its words: some by "maximum context length", LangChain by "prompt is too long"."""
    raise InvalidInputError(
        f"This model's maximum context length is {max_model_len} tokens. The prompt has {length} tokens, which "
        f"leaves no room for an answer. As the prompt is too long, shorten it or raise max_model_len{other_way}.",
        "prompt",
    )
