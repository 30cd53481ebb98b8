import asyncio

import msgspec
import pytest

from outlast import LLM, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.request import PreparedRequest, Prompt
from tests.support import answer
from tests.support.vision import noise, saved

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"properties": {"x": {"enum": [1, 2]}}}}}]
HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "text": lambda: (Prompt("The river"), SamplingParams(n=2, logprobs=2, prompt_logprobs=1, stop=["e "])),
    "beams": lambda: (
        Prompt(token_ids=[5, 6]),
        SamplingParams(best_of=3, use_beam_search=True, early_stopping="never"),
    ),
    "lists": lambda: (
        Prompt("A", cache_salt="mine"),
        SamplingParams(
            logit_bias={9: 5},
            bad_words=["the"],
            repetition_detection=RepetitionDetectionParams(2, 1, 3),
            structured_outputs=StructuredOutputsParams(regex="[a-z]{5}"),
        ),
    ),
    "a tool call": lambda: (
        Chat(messages=HELLO, tools=TOOLS, parses_reply=True, tool_use=ToolUse.of(TOOLS, "required", False)),
        SamplingParams(max_tokens=40),
    ),
}


def final(engine, request):
    async def last_output():
        stream = engine.submit(request)
        while not (output := await stream.next()).finished:
            pass
        return output

    return answer(asyncio.run(last_output()))


def stored(request):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=PreparedRequest)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_prepared_request_is_frozen_and_runs_alike_after_serialization(llm, name):
    prompt, params = REQUESTS[name]()
    params.seed = 7
    request = llm._engine.processor.prepare(prompt, params)
    with pytest.raises(AttributeError, match="immutable"):
        request.token_ids = b""
    assert stored(request) == request
    assert final(llm._engine, stored(request)) == final(llm._engine, request)


def test_a_request_waits_with_its_image_files_and_not_with_their_pixels(seeing):
    processor, params, file = seeing._engine.processor, SamplingParams(seed=1), saved(noise(200, 150))

    def chat():
        return Chat(messages=[{"role": "user", "content": [{"type": "image", "image": file}]}])

    [waiting] = asyncio.run(processor.prepare_call([chat()], params, print, constraint_field="", needs_room=True))
    assert (waiting.image_files, [tile.pixels for tile in waiting.sequence.tiles]) == ((file,), [b""])
    whole = processor.prepare(chat(), params)
    assert processor.load_pixels(stored(waiting)).sequence == whole.sequence
    assert final(seeing._engine, waiting) == final(seeing._engine, whole)


def test_the_prompts_of_a_call_share_its_long_lists_and_leave_nothing_behind(llm):
    processor, params = llm._engine.processor, SamplingParams(allowed_token_ids=list(range(300)))
    before = len(processor._resolver._shared)
    first, second = (processor.prepare(Prompt(text), params).sequence for text in ("A", "B c"))
    assert first.sampling.allowed_token_ids is second.sampling.allowed_token_ids
    del params
    assert len(processor._resolver._shared) <= before


def test_a_refused_call_uses_no_seed(tiny):
    with LLM(tiny, seed=3) as first, LLM(tiny, seed=3) as second:
        with pytest.raises(ValueError, match="empty"):
            second.generate(["A", {"prompt_token_ids": []}])
        assert answer(first.generate("A")[0]) == answer(second.generate("A")[0])
