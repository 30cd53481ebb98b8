"""`LLM`: a list of prompts in, a list of results out."""

import contextlib
import itertools
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from tqdm import tqdm

from outlast.api.args import DEFAULT_MODEL, EngineArgs
from outlast.api.base import EngineHandle, copy_params, ignore, refuse_prompt_adapter
from outlast.api.pooling import copy_pooling_params, own_task
from outlast.api.prompts import PromptType, gather_prompt, prompt_of
from outlast.api.sync_engine import LLMEngine
from outlast.common import checks
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.engine.stream import Stream, StreamGroup
from outlast.frontend.chat.template import Chat, read_chat_template
from outlast.frontend.outputs.types import BeamSearchOutput, BeamSearchSequence, RequestOutput
from outlast.frontend.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.request import PreparedRequest, Prompt
from outlast.frontend.sampling_params import MAX_BEAM_WIDTH, BeamSearchParams, RequestOutputKind, SamplingParams
from outlast.frontend.structured import StructuredOutputsParams

Value = TypeVar("Value")
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Prompts: TypeAlias = PromptType | Sequence[PromptType]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
PoolingParamsEach: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
ProgressBar: TypeAlias = bool | Callable[..., Any]


class LLM(EngineHandle):
    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        tokenizer: str | None = None,
        tokenizer_mode: str = "auto",
        *,
        chat_template: str | None = None,
        **engine_args: Any,
    ) -> None:
        """Starts an engine. Any field of `EngineArgs` is accepted as a keyword."""
        self._chat_template = read_chat_template(chat_template)
        engine_args.setdefault("disable_log_stats", True)
        args = EngineArgs(model, tokenizer=tokenizer, tokenizer_mode=tokenizer_mode, **engine_args)
        self.llm_engine = LLMEngine(args)
        self._engine = self.llm_engine._engine
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Params = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: Any = None,
        prompt_adapter_request: Any = None,
        guided_options_request: Any = None,
        *,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns a result per prompt, in order. All prompts are checked before any runs, except for image contents.

        If a prompt fails later, the others finish, and the error's `outputs` holds their results.
        """
        refuse_prompt_adapter(prompt_adapter_request)
        if constraint := _guided_constraint(guided_options_request):
            sampling_params = _guided(sampling_params or self._engine.processor.default_params(), constraint)
        if prompt_token_ids is None:
            given = _listed(prompts)
        else:
            id_lists = _listed(prompt_token_ids)
            texts = _one_each("prompts", None if prompts is None else _listed(prompts), len(id_lists))
            given = [gather_prompt(text, None, ids) for text, ids in zip(texts, id_lists, strict=True)]
        with contextlib.closing(StreamGroup()) as group:
            streams = self._submit(
                group, given, sampling_params, lora_request, priority, tokenization_kwargs, final_only=True
            )
            return _gather(group, streams, use_tqdm, lambda _, output: output)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, lora_request: Any = None
    ) -> Iterator[RequestOutput]:
        """Yields outputs as they come, per each prompt's `output_kind`. An output's `request_id` is its prompt's index.

        Closing the iterator aborts what is left.
        """
        with contextlib.closing(StreamGroup()) as group:
            streams = self._submit(group, _listed(prompts), sampling_params, lora_request, None, None, final_only=False)
            indexes = {stream: str(index) for index, stream in enumerate(streams)}
            for stream, output in group.drain():
                if output:
                    output.request_id = indexes[stream]
                    yield output

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: Any = None,
        chat_template: str | None = None,
        *,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generates a reply to one conversation, or to each in a list."""
        checks.one_of("chat_template_content_format", chat_template_content_format, ("auto", "string", "openai"))
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        chats: Any = [
            Chat(
                messages=conversation,
                template=chat_template or self._chat_template,
                template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                content_format=chat_template_content_format,
                image_options=mm_processor_kwargs,
            )
            for conversation in conversations
        ]
        for chat in map(self._engine.processor.render, chats):
            chat.images = self._engine.settings.media.read_all_now(chat.images)
        return self.generate(
            chats, sampling_params, None, use_tqdm, lora_request, tokenization_kwargs=tokenization_kwargs
        )

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Any = None,
        use_tqdm: ProgressBar = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Runs beam search. As in vLLM, each sequence's tokens and text include the prompt."""
        if not isinstance(params, BeamSearchParams):
            checks.refuse("params", "a BeamSearchParams", params)
        ignore(concurrency_limit=concurrency_limit)
        sampling = SamplingParams(
            n=checks.integer("beam_width", params.beam_width, 1, MAX_BEAM_WIDTH),
            use_beam_search=True,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            length_penalty=params.length_penalty,
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            structured_outputs=params.structured_outputs,
            watermarking=params.watermarking,
            allowed_token_ids=params.allowed_token_ids,
            logprobs=0,
        )
        results = []
        for result in self.generate(prompts, sampling, use_tqdm=use_tqdm, lora_request=lora_request):
            prompt_text = self._engine.tokenizer.decode(result.prompt_token_ids)
            sequences = [
                BeamSearchSequence(
                    tokens=result.prompt_token_ids + beam.token_ids,
                    logprobs=beam.logprobs or [],
                    cum_logprob=beam.cumulative_logprob or 0.0,
                    text=prompt_text + beam.text,
                    finish_reason=beam.finish_reason,
                    stop_reason=beam.stop_reason,
                )
                for beam in result.outputs
            ]
            results.append(BeamSearchOutput(sequences))
        return results

    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParamsEach = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Any = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """Returns each prompt's vector, in order. All prompts are checked before any runs."""
        given, share, requests = _listed(prompts), self._engine.processor.new_share(), list[PreparedRequest]()
        options = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        each = zip(given, _one_each("pooling_params", pooling_params, len(given)), strict=True)
        for params, run in itertools.groupby(each, key=lambda pair: pair[1]):
            own, add_special = copy_pooling_params(params, options)
            fields = {"add_special_tokens": add_special, "lora_request": lora_request, "share": share}
            ready = self._pooling_prompts([prompt for prompt, _ in run], cache_salt, fields)
            task = pooling_task or own_task(self._engine, own)
            requests += self._engine.processor.prepare_pooling(task, ready, own, "prompts", len(requests))
        return self._pool(requests, use_tqdm)

    def embed(
        self, prompts: Prompts, *, pooling_params: PoolingParamsEach = None, **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """Returns each prompt's embedding. It takes the keywords of `encode`."""
        outputs = self.encode(prompts, pooling_params, pooling_task="embed", **options)
        return list(map(EmbeddingRequestOutput.from_base, outputs))

    def classify(
        self, prompts: Prompts, *, pooling_params: PoolingParamsEach = None, **options: Any
    ) -> list[ClassificationRequestOutput]:
        """Returns each prompt's probability for each class. It takes the keywords of `encode`."""
        outputs = self.encode(prompts, pooling_params, pooling_task="classify", **options)
        return list(map(ClassificationRequestOutput.from_base, outputs))

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each text of `data_2` against its query in `data_1`, or the only one. An embedder gives cosines."""
        processor = self._engine.processor
        own, add_special = copy_pooling_params(
            pooling_params, _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        )
        fields = {"add_special_tokens": add_special, "lora_request": lora_request, "share": processor.new_share()}
        queries, documents = (self._pooling_prompts(_listed(data), cache_salt, fields) for data in (data_1, data_2))
        template = chat_template or self._chat_template
        scoring = processor.prepare_scores(
            queries, documents, own, template, chat_template_kwargs, ("data_1", "data_2")
        )
        return list(map(ScoringRequestOutput.from_base, scoring.scores(self._pool(scoring.requests, use_tqdm))))

    def reward(self, *args: object, **kwargs: object) -> NoReturn:
        checks.unsupported("reward", "pooling with a result for each token. For one score for each text, use classify")

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.processor.default_params()

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def _pooling_prompts(self, given: list[Any], cache_salt: str | None, fields: dict[str, Any]) -> list[Prompt]:
        prompts = [prompt_of(each, request_id=next(self._request_ids), **fields) for each in given]
        for prompt in prompts:
            prompt.cache_salt = prompt.cache_salt or cache_salt
        return prompts

    def _pool(self, requests: list[PreparedRequest], use_tqdm: ProgressBar) -> list[PoolingRequestOutput]:
        with contextlib.closing(StreamGroup()) as group:
            streams = []
            for request in requests:
                streams.append(self._engine.submit(request))
                group.add(streams[-1])
            return _gather(group, streams, use_tqdm, lambda stream, _: stream.pooled())

    def _submit(
        self,
        group: StreamGroup,
        prompts: list[Any],
        sampling_params: Params,
        lora_request: Any,
        priority: Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        *,
        final_only: bool,
    ) -> list[Stream]:
        engine, processor = self._engine, self._engine.processor
        given = processor.default_params() if sampling_params is None else sampling_params
        priorities = 0 if priority is None else checks.listed("priority", priority)
        per_prompt: dict[str, Any] = {"sampling_params": given, "lora_request": lora_request, "priority": priorities}
        each = [_one_each(name, value, len(prompts)) for name, value in per_prompt.items()]
        copies: dict[int, tuple[SamplingParams, bool]] = {}
        checked, share = deque[PreparedRequest | tuple[Prompt, SamplingParams]](), processor.new_share()
        for source, params, adapter, its_priority in zip(prompts, *each, strict=True):
            if id(params) not in copies:
                copies[id(params)] = copy_params(params, tokenization_kwargs)
            own, add_special = copies[id(params)]
            if final_only:
                own.output_kind = RequestOutputKind.FINAL_ONLY
            prompt = source if isinstance(source, Chat) else prompt_of(source, add_special_tokens=add_special)
            prompt.request_id, prompt.share = next(self._request_ids), share
            prompt.lora_request, prompt.priority = adapter, its_priority
            if prompt.images:  # images are decoded only shortly before the request runs
                processor.check(prompt, own)
            checked.append((prompt, own) if prompt.images else processor.prepare(prompt, own))
        streams = []
        while checked:
            ready = checked.popleft()
            streams.append(engine.submit_unprepared(*ready) if isinstance(ready, tuple) else engine.submit(ready))
            group.add(streams[-1])
        return streams


def _listed(prompts: Any) -> list[Any]:
    """Converts one prompt or many to a list. A list of integers is a single prompt."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], numbers.Integral) else prompts


def _guided_constraint(request: object) -> StructuredOutputsParams | None:
    """Converts the `guided_options_request` of vLLM 0.5 and 0.6, which is a dict or an object with such attributes."""
    name = "guided_options_request"
    known = ("json", "regex", "choice", "grammar", "json_object", "decoding_backend", "whitespace_pattern")
    given = checks.mapping(name, request if isinstance(request, Mapping) else getattr(request, "__dict__", request))
    keys = {f"guided_{kind}": kind.removeprefix("decoding_") for kind in known}
    fields = {keys[checks.one_of(name, key, tuple(keys))]: value for key, value in given.items() if value is not False}
    return StructuredOutputsParams.from_optional(**fields)


def _guided(params: Any, constraint: StructuredOutputsParams) -> Any:
    """Adds the constraint to a copy, since the caller may reuse the parameters without it."""
    if isinstance(params, list | tuple):
        return [_guided(each, constraint) for each in params]
    guided, _ = copy_params(params)
    if guided.constraint:
        name = "guided_options_request"
        raise InvalidInputError(f"{name} and sampling_params each constrain the answer. Give one.", name)
    guided.structured_outputs = constraint
    return guided


def _one_each(name: str, given: Value | Sequence[Value], count: int) -> list[Value]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidInputError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return list(given)


def _with_truncation(tokenization_kwargs: Mapping[str, Any] | None, keep: int | None) -> dict[str, Any]:
    return {"truncate_prompt_tokens": keep} | checks.mapping("tokenization_kwargs", tokenization_kwargs)


def _gather(
    group: StreamGroup,
    streams: list[Stream],
    use_tqdm: ProgressBar,
    result_of: Callable[[Stream, RequestOutput], Value],
) -> list[Value]:
    results: dict[Stream, Any] = dict.fromkeys(streams)
    make_bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    with make_bar(total=len(streams), desc="Processed prompts", disable=not use_tqdm, dynamic_ncols=True) as bar:
        try:
            for stream, output in group.drain():
                results[stream] = output and result_of(stream, output)
                bar.update()
        except OutlastError as error:
            error.outputs = list(results.values())
            raise
    return list(results.values())
