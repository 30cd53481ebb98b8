"""Turns a call's texts, or its pairs of them, into pooling requests."""

import dataclasses
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.sequence_params import Pooling, SequenceParams
from outlast.common.logs import warn_once
from outlast.frontend.pooling.inputs import Fitting, Render, chat_renderer, plain_renderer
from outlast.frontend.pooling.outputs import Finishing, PoolingOutput, PoolingRequestOutput
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.pooling.settings import PoolingSettings
from outlast.frontend.request import OutputParams, PreparedRequest, Prompt
from outlast.frontend.resolver import pooling_footprint
from outlast.frontend.sampling_params import RequestOutputKind
from outlast.frontend.tokenization.tokenizer import Tokenizer


class Scoring(NamedTuple):
    """The requests that score a call's documents. With an embedder, the first `queries` of them are the queries'."""

    requests: list[PreparedRequest]
    queries: int = 0

    def scores(self, outputs: Sequence[PoolingRequestOutput]) -> list[PoolingRequestOutput]:
        """Takes the requests' results, and returns one for each document, whose vector is its score."""
        if not self.queries:
            return list(outputs)
        return [_cosine(outputs[at % self.queries], document) for at, document in enumerate(outputs[self.queries :])]


def _cosine(query: PoolingRequestOutput, document: PoolingRequestOutput) -> PoolingRequestOutput:
    first, second = (each.outputs.data.astype(np.float64) for each in (query, document))
    cosine = (first * second).sum() / max((np.square(first).sum() * np.square(second).sum()) ** 0.5, 1e-24)
    return PoolingRequestOutput(
        request_id=document.request_id,
        outputs=PoolingOutput(np.array([cosine], np.float32)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
        finished=True,
    )


class PoolingPreparer:
    """Prepares the requests of one call. `arrive` registers a prompt with the engine, and returns its cache salt."""

    def __init__(
        self,
        settings: PoolingSettings,
        tokenizer: Tokenizer,
        params: PoolingParams,
        arrive: Callable[[Prompt], bytes],
        *,
        vocab_size: int,
        max_length: int,
    ) -> None:
        self._settings, self._tokenizer, self._arrive, self._pipeline = settings, tokenizer, arrive, settings.pipeline
        keep, cuts_left = params.truncate_prompt_tokens, params.truncation_side == "left"
        self._fitting = Fitting(tokenizer, vocab_size, max_length, keep, cuts_left, field="")
        activates = params.activates(embeds=settings.task == "embed")
        activates = settings.activates if activates is None else activates
        dimensions = settings.check_dimensions(params.dimensions) or settings.dimensions
        finishing = Finishing(settings.activation if activates else "identity", dimensions)
        self._output = OutputParams(kind=RequestOutputKind.FINAL_ONLY, detokenize=False, finishing=finishing)
        self._lead = self._pipeline.default_prompt
        if params.prompt_name is not None:
            if not settings.prompts:
                raise InvalidInputError("prompt_name is given, and the model's files name no prompts.", "prompt_name")
            self._lead = settings.prompts[checks.one_of("prompt_name", params.prompt_name, tuple(settings.prompts))]

    def texts(self, prompts: Sequence[Prompt], field: str, first_index: int = 0) -> list[PreparedRequest]:
        fitting, requests = dataclasses.replace(self._fitting, field=field, first_index=first_index), []
        if self._pipeline.template_options is not None and self._settings.task == "embed":
            render = self._chat_renderer(None, {})
            for at, prompt in enumerate(prompts):
                if prompt.token_ids is None:
                    requests.append(self._request(prompt, fitting.templated(render, [fitting.text_of(prompt, at)], at)))
                else:
                    requests += self._plain_texts(dataclasses.replace(fitting, first_index=first_index + at), [prompt])
            return requests
        return self._plain_texts(fitting, prompts)

    def shortened(self, prompts: Sequence[Prompt], name: str, most: int | None, field: str) -> Sequence[Prompt]:
        """Applies the limit called `name`, of which 0 is none."""
        most = checks.integer(name, most or 0, 0)
        return self._fitting.shortened(prompts, most, field) if most else prompts

    def scores(
        self,
        queries: Sequence[Prompt],
        documents: Sequence[Prompt],
        template: str | None,
        template_kwargs: Mapping[str, Any],
        fields: tuple[str, str],
    ) -> Scoring:
        for name, prompts in zip(fields, (queries, documents), strict=True):
            if not prompts:
                raise InvalidInputError(f"{name} is empty.", name)
        if len(queries) not in (1, len(documents)):
            message = (
                f"{fields[0]} must have one text, or as many as {fields[1]} ({len(documents)}), got {len(queries)}."
            )
            raise InvalidInputError(message, fields[0])
        if self._settings.task == "embed":
            if template:
                raise InvalidInputError("chat_template is for a reranker, and this model embeds.", "chat_template")
            _ignore_options(template_kwargs)
            return Scoring(self.texts(queries, fields[0]) + self.texts(documents, fields[1]), len(queries))
        for query in queries:
            _check_plain(query)
            if not query.add_special_tokens:
                warn_once("add_special_tokens is ignored: a reranker needs them to tell the query from the document.")
        fitting, requests = dataclasses.replace(self._fitting, field=fields[1]), []
        render = self._pair_renderer(template, template_kwargs)
        if render or self._settings.joins_pairs:
            query_texts = [fitting.text_of(query, at, fields[0]) for at, query in enumerate(queries)]
            if not (render or self._tokenizer.control_cuts(query_texts[0])):
                warn_once("This reranker probably needs a chat_template: the query and the document are only joined.")
            for at, document in enumerate(documents):
                texts = query_texts[at % len(queries)], fitting.text_of(document, at)
                ids = fitting.templated(render or self._joined, texts, at, escapes=bool(render))
                requests.append(self._request(document, ids))
            return Scoring(requests)
        query_tokens = list(fitting.tokenize(queries, self._lead, fields[0]))
        for at, (document, tokens) in enumerate(zip(documents, fitting.tokenize(documents), strict=True)):
            ids, second_start = fitting.pair(query_tokens[at % len(queries)], tokens, at)
            requests.append(self._request(document, ids, second_start=second_start))
        return Scoring(requests)

    def _plain_texts(self, fitting: Fitting, prompts: Sequence[Prompt]) -> list[PreparedRequest]:
        lead_tokens, requests = 0, []
        if self._lead and not self._pipeline.pools_prompt:
            [lead_ids] = self._tokenizer.encode_each([self._lead])
            lead_tokens = len(self._tokenizer.prefix_ids) + len(lead_ids) + len(self._tokenizer.suffix_ids[1:])
        for at, (prompt, tokens) in enumerate(zip(prompts, fitting.tokenize(prompts, self._lead), strict=True)):
            ids = fitting.single(prompt, tokens, at)
            skipped = min(lead_tokens, len(ids) - 1) if prompt.token_ids is None else 0
            requests.append(self._request(prompt, ids, skipped, _second_start(prompt, len(ids))))
        return requests

    def _joined(self, texts: Sequence[str]) -> str:
        return self._tokenizer.decode(self._tokenizer.prefix_ids) + self._lead + "".join(texts)

    def _pair_renderer(self, template: str | None, options: Mapping[str, Any]) -> Render | None:
        own = self._tokenizer.public.chat_template
        plain = own.get("rerank") if isinstance(own, dict) else None
        if template or (not plain and self._pipeline.template_options is not None):
            return self._chat_renderer(template, options)
        _ignore_options(options)
        return plain_renderer(plain) if plain else None

    def _chat_renderer(self, template: str | None, options: Mapping[str, Any]) -> Render:
        template = self._tokenizer.chat_template(template, with_tools=False)
        options = {**(self._pipeline.template_options or {}), **options}
        return chat_renderer(self._tokenizer, template, self._lead, options)

    def _request(
        self, prompt: Prompt, ids: list[int], skipped: int = 0, second_start: int | None = None
    ) -> PreparedRequest:
        _check_plain(prompt)
        salt = self._arrive(prompt)
        sequence = SequenceParams(
            prompt_length=len(ids),
            max_length=len(ids) + 1,
            priority=prompt.priority,
            cache_salt=salt,
            pooling=Pooling(self._settings.reads_all, skipped, second_start),
        )
        return PreparedRequest(
            request_id=prompt.request_id,
            share=prompt.share,
            token_ids=array("i", ids).tobytes(),
            sequence=sequence,
            output=self._output,
            footprint=pooling_footprint(len(ids), self._settings.size),
        )


def _ignore_options(template_kwargs: Mapping[str, Any]) -> None:
    if template_kwargs:
        warn_once("instruction and chat_template_kwargs are ignored: no chat template reads them for this model.")


def _check_plain(prompt: Prompt) -> None:
    if prompt.images:
        raise InvalidInputError("A pooling model takes text only, and the prompt has an image.", "prompt")
    if prompt.lora_request is not None:
        checks.unsupported("lora_request", "LoRA adapters for pooling models")


def _second_start(prompt: Prompt, length: int) -> int | None:
    if prompt.token_type_ids is None:
        return None
    types = checks.token_ids("token_type_ids", prompt.token_type_ids, 2)
    if len(types) != length or types != sorted(types):
        checks.refuse("token_type_ids", f"zeros and then ones, for the prompt's {length} tokens", types)
    return types.count(0)
