"""Fill-in-the-middle: a prompt that asks a code model for the text between a prefix and a suffix."""

import re
from collections.abc import Sequence

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.request import Prompt
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.truncation import Truncation

# The tokens before the prefix, before the suffix and before the answer.
_PREFIX_FIRST = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4, Olmo
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
_SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]")  # Codestral, whose answer goes straight on from the prefix

# A model ends the middle as it ended a file in training, which need not be how it ends a chat's turn.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>"),
)
_MAX_REPEATED_TOKENS = 4_000_000  # of the suffix, over all prompts of a request


class Infill:
    """Builds prompts as token ids, since the tokens may be ones that no text spells."""

    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._truncation = tokenizer, Truncation(max_model_len)
        named = tokenizer.public.init_kwargs.get("fim_token_ids")  # by a GGUF file
        spelled = (ids for pieces in (*_PREFIX_FIRST, _SUFFIX_FIRST) if len(ids := self._ids(pieces)) == len(pieces))
        self._marker_ids: list[int] = named or next(spelled, [])
        if not self._marker_ids:
            raise InvalidInputError(
                "suffix needs a model whose tokenizer has tokens for fill-in-the-middle, such as <|fim_prefix|>.",
                "suffix",
            )
        self.end_ids = [*self._marker_ids, *self._ids(_END_TOKENS)]
        self._control_ids = {*self.end_ids, *tokenizer.markers_for("").values()}

    def prompts(self, prefixes: Sequence[object], suffix: str, *, add_special_tokens: bool) -> list[Prompt]:
        """Control tokens in either text stay text, since the file that is being edited may mention them."""
        after = self._encode(checks.text("suffix", suffix), is_continuation=True)
        if len(after) * (len(prefixes) - 1) > _MAX_REPEATED_TOKENS:
            checks.refuse(
                "suffix", f"at most {_MAX_REPEATED_TOKENS:,} tokens over all prompts", len(after) * len(prefixes)
            )
        start = self._tokenizer.prefix_ids if add_special_tokens else []
        prefix_id, suffix_id, *middle = self._marker_ids
        prompts = []
        for prefix in prefixes:
            if not isinstance(prefix, str | None):
                raise InvalidInputError("suffix needs a prompt that is text, and not token ids.", "suffix")
            parts = [prefix_id, *self._encode(checks.text("prompt", prefix or ""))], [suffix_id, *after]
            first, second = parts if middle else reversed(parts)
            prompts.append(Prompt(token_ids=self._truncation.cut([*start, *first, *second, *middle])))
        return prompts

    def _ids(self, pieces: Sequence[str]) -> list[int]:
        return [token_id for token_id in map(self._tokenizer.piece_id, pieces) if token_id is not None]

    def _encode(self, text: str, *, is_continuation: bool = False) -> Sequence[int]:
        if not text:
            return []
        tokenizer, cuts = self._tokenizer, list[int]()
        ids = self._truncation.encode(tokenizer, text, False)  # which refuses a huge text without tokenizing it all
        if typed := self._control_ids.intersection(ids):
            spellings = "|".join(re.escape(tokenizer.piece(token_id).lstrip("▁")) for token_id in typed)
            cuts = [match.start() + 1 for match in re.finditer(spellings, text)]
        if is_continuation and tokenizer.has_space_prefix:
            return tokenizer.encode_continuation(text, cuts)
        return tokenizer.encode(text, add_special_tokens=False, cuts=cuts) if cuts else ids
