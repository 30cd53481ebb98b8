"""The response format that chat completions and completions share: a list of choices, with usage."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar

from outlast.common.errors import OutlastError
from outlast.frontend.outputs.types import RequestOutput
from outlast.protocols.errors import error_body
from outlast.protocols.generation import DONE, Generation, Piece, event
from outlast.protocols.logprobs import LogprobWriter
from outlast.protocols.schemas import GenerationBody
from outlast.protocols.service import Service


class ChoicesWriter(abc.ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # Clients of vLLM index these fields, so a non-streaming response has them even when they are null.
    null_fields: ClassVar[tuple[str, ...]] = (
        "service_tier",
        "system_fingerprint",
        "kv_transfer_params",
        "ec_transfer_params",
        "metrics",
    )
    null_choice_fields: ClassVar[tuple[str, ...]] = ("token_ids", "routed_experts", "weight_versions")

    def __init__(self, service: Service, generation: Generation, body: GenerationBody) -> None:
        as_ids = body.return_tokens_as_token_ids
        as_ids = service.options.return_tokens_as_token_ids if as_ids is None else as_ids
        self.logprobs = LogprobWriter(service.engine.tokenizer, as_ids)
        self._generation, self._options = generation, body.stream_options
        self._reports_cache, self._has_begun = service.reports_cache, False
        self._head = {
            "id": generation.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": generation.created,
            "model": generation.model,
        }

    @abc.abstractmethod
    def choice(self, piece: Piece) -> dict[str, Any]: ...

    def chunks(self, piece: Piece) -> Iterable[dict[str, Any]]:
        return [self.choice(piece)]

    def extras(self, result: RequestOutput) -> dict[str, Any]:
        """Returns further top-level fields, given the first output."""
        return {}

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        choices = [dict.fromkeys(self.null_choice_fields) | self.choice(piece) for piece in pieces]
        reply = self._head | {"choices": choices, "usage": self._usage()}
        return reply | dict.fromkeys(self.null_fields) | self.extras(pieces[0].result)

    def events(self, piece: Piece) -> Iterable[bytes]:
        for choice in self.chunks(piece):
            chunk = self._head | {"choices": [choice]} | ({} if self._has_begun else self.extras(piece.result))
            if self._options and self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            self._has_begun = True
            yield event(chunk)

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]:
        if error:
            yield event(error_body(error))
        elif self._options and self._options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield DONE

    def _usage(self) -> dict[str, Any]:
        counts = self._generation
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens} if self._reports_cache else None,
            "completion_tokens_details": None,
        }
