"""A request before and after the `Processor`: `Prompt` goes in, and `PreparedRequest` comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from outlast.common.fair_queue import Share
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.frontend.adapters import LoRARequest
from outlast.frontend.outputs.validation import Validation
from outlast.frontend.pooling.outputs import Finishing
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.sampling_params import RepetitionDetectionParams, RequestOutputKind
from outlast.frontend.thinking import Thinking

NO_SEED = -1  # the engine then assigns one on submission, so that a refused request uses none


@dataclass(slots=True)
class Prompt:
    """A request's input: text, token ids or both. `Chat` is the subclass for a conversation."""

    text: str | None = None
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None
    images: Sequence[Any] = ()  # as the caller gave them
    image_options: Mapping[str, Any] | None = None
    lora_request: Any = None
    request_id: str = ""
    priority: int = 0
    seed: int | None = None  # used if the sampling parameters have none
    share: Share = Share()
    cuts: Sequence[int] = ()  # sorted offsets in the text, inside control tokens that are to stay plain text
    token_type_ids: Sequence[int] | None = None  # for an encoder, beside `token_ids`
    # The stored entry whose deletion drops this prompt's blocks from the disk cache. None keeps them off the disk.
    cache_owner: str | None = ""


class OutputParams(Struct, frozen=True, kw_only=True):
    """How the engine turns a request's tokens into choices, text and events."""

    n: int = 1
    width: int = 1  # the sequences that run, of which the best `n` are returned
    is_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    min_tokens: int = 0
    max_tokens: int | None = None  # as the caller asked
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    stops_skip_reasoning: Thinking | None = None  # how the reply begins, if stop strings apply to its answer only
    repetition_detection: RepetitionDetectionParams | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    shown_token_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for the reply's parser
    drops_first_space: bool = False  # SentencePiece puts one before a text's first word
    prompt_logprob_start: int = 0
    reply: ReplyFormat | None = None  # if the text is parsed into reasoning, content and tool calls
    validation: Validation | None = None  # if the grammar allows more than the request's schemas do
    finishing: Finishing = Finishing()  # of a pooling request's vector


class Footprint(NamedTuple):
    """The memory that a request takes while it runs."""

    total_bytes: int
    branch_bytes: int  # what the worker holds for each of its sequences


class PreparedRequest(Struct, frozen=True, kw_only=True):
    """A request that has passed every check. It is plain data, which msgspec can serialize."""

    request_id: str
    share: Share
    token_ids: bytes  # int32, with the images' placeholders expanded
    sequence: SequenceParams
    output: OutputParams
    footprint: Footprint
    text: str | None = None
    lora_request: LoRARequest | None = None
    # Files are smaller than pixels, so a queued request may hold these and empty tiles. See `Processor.load_pixels`.
    image_files: tuple[bytes, ...] = ()
    image_options: Mapping[str, Any] | None = None
    answer_so_far: tuple[int, ...] = ()  # from an earlier server, for a request with one sequence to go on from
