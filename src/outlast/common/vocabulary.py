"""The tokenizer, as a worker needs it."""

from msgspec import Struct


class Vocabulary(Struct):
    """What grammars are matched against. A worker gets it before its first grammar."""

    tokenizer_json: str
    size: int  # the larger of the model's and the tokenizer's
    eos_token_ids: list[int]
    added_text_ids: list[int]  # added tokens that are ordinary text, such as Gemma's HTML tags
