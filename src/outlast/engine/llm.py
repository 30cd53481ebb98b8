"""`LLM`: a list of prompts in, a list of results out."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from tqdm import tqdm

from outlast.common import checks
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.sampling_params import MAX_BEAM_WIDTH, BeamSearchParams, RequestOutputKind, SamplingParams
from outlast.common.structured import StructuredOutputsParams, guided_constraint
from outlast.engine.args import DEFAULT_MODEL, EngineArgs
from outlast.engine.base import EngineHandle, gather_prompt, gather_terms, ignore, refuse_prompt_adapter
from outlast.engine.stream import Stream, StreamGroup
from outlast.engine.sync_engine import LLMEngine
from outlast.inputs.chat import Chat, read_chat_template
from outlast.inputs.prompts import Prompt, PromptType
from outlast.inputs.rules import Terms
from outlast.outputs.types import BeamSearchOutput, BeamSearchSequence, RequestOutput

Value = TypeVar("Value")
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Prompts: TypeAlias = PromptType | Sequence[PromptType]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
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
        """Takes any field of `EngineArgs`."""
        self._chat_template = read_chat_template(chat_template)
        engine_args.setdefault("disable_log_stats", True)
        self.llm_engine = LLMEngine(
            EngineArgs(model, tokenizer=tokenizer, tokenizer_mode=tokenizer_mode, **engine_args)
        )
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
        """Results come in the prompts' order. Every prompt is checked before any is run, but for its pictures.

        If one fails later, the others finish, and the error's `outputs` holds their results.
        """
        refuse_prompt_adapter(prompt_adapter_request)
        if constraint := guided_constraint(guided_options_request):
            sampling_params = _guided(sampling_params or self._engine.default_params(), constraint)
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
            return _gather(group, streams, use_tqdm)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, lora_request: Any = None
    ) -> Iterator[RequestOutput]:
        """Outputs as they come, of each prompt's `output_kind`. An output's `request_id` is its prompt's index.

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
        """Takes one conversation or a list of them."""
        checks.one_of("chat_template_content_format", chat_template_content_format, ("auto", "string", "openai"))
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        chats = [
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
        prompts: Any = [self._engine.read_urls(self._engine.render(chat)) for chat in chats]
        return self.generate(
            prompts, sampling_params, None, use_tqdm, lora_request, tokenization_kwargs=tokenization_kwargs
        )

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Any = None,
        use_tqdm: ProgressBar = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """As in vLLM, a sequence's tokens and text begin with its prompt's."""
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

    def encode(self, *args: object, **kwargs: object) -> NoReturn:
        checks.unsupported("Pooling", "embeddings, scores or classification")

    embed = score = classify = reward = encode

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.default_params()

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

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
        engine = self._engine
        given = engine.default_params() if sampling_params is None else sampling_params
        urgencies = [0] * len(prompts) if priority is None else checks.listed("priority", priority)
        priorities: list[int] = _one_each("priority", urgencies, len(prompts))
        shared: dict[int, tuple[Terms, bool]] = {}
        checked = []
        adapters = _one_each("lora_request", lora_request, len(prompts))
        for prompt, params, adapter in zip(
            prompts, _one_each("sampling_params", given, len(prompts)), adapters, strict=True
        ):
            if id(params) not in shared:
                shared[id(params)] = gather_terms(params, tokenization_kwargs)
            terms, add_special = shared[id(params)]
            if final_only:
                terms.params.output_kind = RequestOutputKind.FINAL_ONLY
            ready = Prompt.of(prompt, add_special_tokens=add_special, lora_request=adapter)
            checked.append((engine.check(ready, terms), terms))
        streams, share = [], engine.new_share()
        for (prompt, terms), urgency in zip(checked, priorities, strict=True):
            streams.append(engine.submit(prompt, terms, next(self._request_ids), priority=urgency, share=share))
            group.add(streams[-1])
        return streams


def _listed(prompts: Any) -> list[Any]:
    """From one prompt or many. A list of integers is one."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], numbers.Integral) else prompts


def _guided(params: Any, constraint: StructuredOutputsParams) -> Any:
    """Copies, since the caller may use the parameters again without the constraint."""
    if isinstance(params, list | tuple):
        return [_guided(each, constraint) for each in params]
    guided = Terms.of(params).params
    if guided.structured_outputs or guided.guided_decoding:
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


def _gather(group: StreamGroup, streams: list[Stream], use_tqdm: ProgressBar) -> list[RequestOutput]:
    results: dict[Stream, Any] = dict.fromkeys(streams)
    make_bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    with make_bar(total=len(streams), desc="Processed prompts", disable=not use_tqdm, dynamic_ncols=True) as bar:
        try:
            for stream, output in group.drain():
                results[stream] = output
                bar.update()
        except OutlastError as error:
            error.outputs = list(results.values())
            raise
    return list(results.values())
