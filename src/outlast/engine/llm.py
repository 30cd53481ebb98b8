"""`LLM`: a list of prompts in, a list of results out."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from tqdm import tqdm

from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.sampling_params import RequestOutputKind, SamplingParams
from outlast.engine.args import DEFAULT_MODEL, EngineArgs
from outlast.engine.core import Engine
from outlast.engine.stats import EngineStats
from outlast.engine.stream import Stream, StreamGroup
from outlast.inputs.chat import Chat
from outlast.inputs.prompts import Prompt, PromptType
from outlast.outputs.types import RequestOutput

Value = TypeVar("Value")
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    def __init__(self, model: str = DEFAULT_MODEL, tokenizer: str | None = None, **engine_args: Any) -> None:
        self._engine = Engine(EngineArgs(model, tokenizer=tokenizer, **engine_args))
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Results come in the prompts' order. Every prompt is checked before any is run.

        If one fails while it runs, the others finish, and the error's `outputs` holds their results.
        """
        given: Any = prompts
        if isinstance(given, str | Mapping) or not hasattr(given, "__iter__"):
            given = [given]
        elif (given := list(given)) and isinstance(given[0], int):
            given = [given]
        return self._run([Prompt.of(prompt) for prompt in given], sampling_params, use_tqdm, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Takes one conversation or a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        prompts = [
            Chat(
                messages=conversation,
                template=chat_template,
                template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
            ).render(self._engine.tokenizer)
            for conversation in conversations
        ]
        return self._run(prompts, sampling_params, use_tqdm, None)

    def get_tokenizer(self) -> Any:
        return self._engine.tokenizer.public

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.default_params()

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _run(
        self,
        prompts: list[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool,
        priority: Sequence[int] | None,
    ) -> list[RequestOutput]:
        engine = self._engine
        given = engine.default_params() if sampling_params is None else sampling_params
        params = _one_each("sampling_params", given, len(prompts))
        priorities = _one_each("priority", priority or 0, len(prompts))
        checked = list(map(engine.check, prompts, params))
        with contextlib.closing(StreamGroup()) as group:
            streams = []
            for prompt, own, urgency in zip(checked, params, priorities, strict=True):
                final_only = own.clone()
                final_only.output_kind = RequestOutputKind.FINAL_ONLY
                streams.append(engine.submit(prompt, final_only, next(self._request_ids), priority=urgency))
                group.add(streams[-1])
            return _gather(group, streams, use_tqdm=use_tqdm)


def _one_each(name: str, given: Value | Sequence[Value], count: int) -> list[Value]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidInputError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return list(given)


def _gather(group: StreamGroup, streams: list[Stream], *, use_tqdm: bool) -> list[RequestOutput]:
    results: dict[Stream, RequestOutput] = {}
    failure: OutlastError | None = None
    with tqdm(total=len(streams), desc="Processed prompts", disable=not use_tqdm, dynamic_ncols=True) as bar:
        while group.open:
            for stream in group.wait():
                try:
                    if output := group.poll(stream):
                        results[stream] = output
                except OutlastError as error:
                    failure = failure or error
            bar.update(len(streams) - len(group.open) - bar.n)
    if failure:
        failure.outputs = [results.get(stream) for stream in streams]
        raise failure
    return [results[stream] for stream in streams]
