"""What a stream's events say when pieces come apart or out of order, which a fast model leaves to chance."""

import json
from types import SimpleNamespace

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from outlast.inputs.thinking import THINK, Thinking
from outlast.outputs.types import CompletionOutput
from outlast.replies.reply import Expectation
from outlast.server.chat import _ChatWriter
from outlast.server.conversation import Conversation
from outlast.server.generation import Piece
from outlast.server.options import ServerOptions
from outlast.server.responses import _ResponsesWriter
from outlast.server.responses_input import ResponsesBody
from outlast.server.schemas import ChatBody

SERVICE = SimpleNamespace(
    engine=SimpleNamespace(tokenizer=SimpleNamespace(thinking_tags=THINK)),
    options=ServerOptions(),
    tokens_as_ids=lambda body: False,
)
GENERATION = SimpleNamespace(id="a", created=0, model="m", prompt_tokens=1, cached_tokens=0, completion_tokens=1)


def events(writer, *pieces):
    for index, text, finish_reason in pieces:
        output = CompletionOutput(index, text, [], None, None, finish_reason)
        for event in writer.events(Piece(index, SimpleNamespace(prompt_logprobs=None), output)):
            yield json.loads(event.partition(b"data: ")[2])


def test_an_item_is_complete_although_the_next_has_not_begun():
    writer = _ResponsesWriter(SERVICE, Conversation(GENERATION, Expectation(Thinking.BEGUN)), ResponsesBody())
    sent = events(writer, (0, "Hm.</think>", None), (0, "Dry", None), (0, ", and", "length"))
    statuses = [each["item"]["status"] for each in sent if each["type"] == "response.output_item.done"]
    assert statuses == ["completed", "incomplete"]


def test_the_client_keeps_choices_apart_that_begin_out_of_order():
    body = ChatBody(messages=[{"role": "user"}], n=3, stream=True)
    writer, state = _ChatWriter(SERVICE, Conversation(GENERATION, Expectation()), body), ChatCompletionStreamState()
    for chunk in events(writer, (2, "C", "stop"), (0, "A", "stop"), (1, "B", "stop")):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    assert [choice.message.content for choice in state.get_final_completion().choices] == ["A", "B", "C"]
