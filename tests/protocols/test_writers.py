"""What a stream's events say when pieces come apart or out of order, which a fast model leaves to chance."""

import json
from functools import partial
from types import SimpleNamespace

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from outlast.frontend.outputs.types import CompletionOutput, RequestOutput
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.request import OutputParams
from outlast.frontend.thinking import THINK, Thinking
from outlast.protocols.generation import Generation
from outlast.protocols.openai.chat import _ChatWriter
from outlast.protocols.openai.responses import ResponsesWriter
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.openai.responses_tools import ResponsesTools
from outlast.protocols.schemas import ChatBody
from outlast.server.options import ServerOptions

SERVICE = SimpleNamespace(
    engine=SimpleNamespace(tokenizer=SimpleNamespace(thinking_tags=THINK)),
    options=ServerOptions(),
    reports_cache=False,
)


def events(kind, body, reply, *pieces):
    generation = Generation("a", "m", [], OutputParams(reply=reply))
    writer = kind(SERVICE, generation, body)
    for index, text, finish_reason in pieces:
        output = CompletionOutput(index, text, [], None, None, finish_reason)
        [piece] = generation.pieces(0, RequestOutput("a", None, [1], None, [output], False))
        for event in writer.events(piece):
            yield json.loads(event.partition(b"data: ")[2])


def test_an_item_is_complete_although_the_next_has_not_begun():
    pieces = (0, "Hm.</think>", None), (0, "Dry", None), (0, ", and", "length")
    sent = events(
        partial(ResponsesWriter, tools=ResponsesTools()), ResponsesBody(), ReplyFormat(Thinking.BEGUN), *pieces
    )
    statuses = [each["item"]["status"] for each in sent if each["type"] == "response.output_item.done"]
    assert statuses == ["completed", "incomplete"]


def test_the_client_keeps_choices_apart_that_begin_out_of_order():
    body = ChatBody(messages=[{"role": "user"}], n=3, stream=True)
    state = ChatCompletionStreamState()
    for chunk in events(_ChatWriter, body, ReplyFormat(), (2, "C", "stop"), (0, "A", "stop"), (1, "B", "stop")):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    assert [choice.message.content for choice in state.get_final_completion().choices] == ["A", "B", "C"]
