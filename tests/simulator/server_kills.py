"""A run in which the whole server is killed too. Only what the database has committed outlives a kill."""

import json
from array import array
from types import SimpleNamespace

from outlast.common.errors import EngineDeadError
from outlast.common.fair_queue import Share
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.engine.executors.supervisor import Cause, Supervisor
from outlast.engine.journal import Journal
from outlast.engine.request import Request
from outlast.engine.search import Samples
from outlast.engine.stream import Stream
from outlast.frontend.outputs.types import RequestMetrics
from outlast.frontend.outputs.validation import Validation
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.request import Footprint, OutputParams, PreparedRequest, Prompt
from outlast.frontend.sampling_params import RequestOutputKind
from outlast.frontend.thinking import THINK, Thinking
from outlast.protocols.checkpoint import Checkpoint
from outlast.protocols.generation import Generation
from outlast.protocols.openai.responses import ResponsesWriter
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.openai.responses_tools import ResponsesTools
from outlast.stored.database import connect
from outlast.stored.responses import records
from outlast.stored.responses.steps import Recorder
from outlast.stored.tables import Limits, Tables
from outlast.worker.execution.sampling import uniform
from tests.simulator.fakes import EOS, VOCAB_SIZE, entries, entry, predict
from tests.simulator.world import MAX_TICKS, World
from tests.support.agents import tools

_CALL = '<tool_call>{"name": "note", "arguments": {"text": "'
_PIECES = [b"", *(text.encode() for text in [_CALL, '"}}</tool_call>', "</think>", " ", "\n", "<", "é", "a", "b", "c"])]
_PIECES += [*_PIECES[1:], b"\xc3", b"\xa9", b"tool_call>", b"/think>", b"d"]
TOKENIZER = SimpleNamespace(eos_token_id=EOS, special_ids={EOS}, thinking_tags=THINK, token_bytes=_PIECES.__getitem__)
_STOP = "ab"


class Response:
    """A background response: its run in the present server, and what its client has seen from all of them."""

    def __init__(self, rng, number):
        self.id, self.seed, self.max_tokens = f"resp_{number}", rng.getrandbits(32), rng.randint(1, 20)
        self.prompt = rng.choices(range(1, VOCAB_SIZE), k=rng.randint(1, 8))
        self.reply = ReplyFormat(rng.choice(list(Thinking)), tool_use=ToolUse.of(tools("note"), "auto", None))
        self.validation = rng.choice([None, Validation()])
        self.stream = self.recorder = None
        self.is_accepted = self.is_cancelled = False
        self.seen, self.next_step = [], 0

    def submit(self, journal, checkpoint, steps, seed):
        """As `intake.start` does it."""
        length = len(self.prompt)
        prepared = PreparedRequest(
            request_id=self.id,
            share=Share(),
            token_ids=array("i", self.prompt).tobytes(),
            sequence=SequenceParams(
                prompt_length=length, max_length=length + self.max_tokens, stop_token_ids=frozenset([EOS]), seed=seed
            ),
            output=OutputParams(
                kind=RequestOutputKind.DELTA, stop=(_STOP,), reply=self.reply, validation=self.validation
            ),
            footprint=Footprint(100, 100),
        )
        prepared = checkpoint.restore_request(prepared, VOCAB_SIZE)
        request = Request(prepared, None, lambda each: Samples(each, TOKENIZER), RequestMetrics(0))
        journal.submit(request)
        self.stream = Stream(request, journal.abort)
        checkpoint.note(Prompt(""), self.stream)
        generation = Generation(self.id, "m", [self.stream], prepared.output)
        service = SimpleNamespace(engine=SimpleNamespace(tokenizer=TOKENIZER))
        writer = ResponsesWriter(service, generation, ResponsesBody(background=True), ResponsesTools())
        self.recorder = Recorder(writer, self.prompt, steps)

    def undisturbed(self):
        values, data, count, reason = entries(self.prompt), b"", 0, None
        while not reason:
            token = predict(values, uniform(self.seed, len(values)))
            values.append(entry(values[-1], token))
            data, count = data + _PIECES[token], count + 1
            is_stopped = token == EOS or data.endswith(_STOP.encode())
            reason = "stop" if is_stopped else "length" if count == self.max_tokens else None
        text = data.removesuffix(b"\xc3").decode(errors="replace").removesuffix(_STOP)
        (reply := Reply(self.reply)).read(text, reason)
        return [block.text for block in reply.blocks], count, "completed" if reason == "stop" else "incomplete"

    def verify(self, tables):
        assert self.seen == tables.load(self.id, "events"), "an event that was sent has changed"
        assert [event["sequence_number"] for event in self.seen] == list(range(len(self.seen))), "a gap or a repeat"
        final, (texts, count, status) = self.seen[-1]["response"], self.undisturbed()
        added = [event["item"] for event in self.seen if event["type"] == "response.output_item.added"]
        told = [
            "".join(each["delta"] for each in self.seen if "delta" in each and each["item_id"] == item["id"])
            for item in added
        ]
        assert [item.get("call_id") for item in added] == [item.get("call_id") for item in final["output"]]
        assert told == [
            item["content"][0]["text"] if "content" in item else item["arguments"] for item in final["output"]
        ]
        if final["status"] == "cancelled":
            assert self.is_cancelled
            assert "\0".join(texts).startswith("\0".join(told)), "text has changed"
        else:
            assert (told, final["usage"]["output_tokens"], final["status"]) == (texts, count, status), json.dumps(final)


class KilledWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.db = connect(None)
        self.tables = Tables(self.db, Limits(max_bytes=1 << 30, retention_s=1))
        self.responses = {}
        self.db.execute("BEGIN")

    def run(self):
        for tick in range(MAX_TICKS):
            self.storm = tick < 2 * self.storm_ticks
            if not self.storm and all(each.next_step is None for each in self.responses.values()):
                break
            self.now += 0.5
            self.server_acts()
            self.engine_acts()
            if self.worker and not self.worker.frozen_by:
                self.worker_acts(self.worker)
        for response in self.responses.values():
            response.verify(self.tables)
            self.marks["call"] += any("call_id" in event.get("item", ()) for event in response.seen)
        self.db.close()
        return self.marks

    def random_fault(self, chunks):
        cause = super().random_fault(chunks)
        return None if cause is Cause.OUT_OF_MEMORY else cause  # which shrinks the cache, and so may cut an answer

    def server_acts(self):
        rng = self.rng
        if self.storm and rng.random() < 0.1:
            self.create(Response(rng, int(2 * self.now)))
        if self.storm and self.responses and rng.random() < 0.02:
            self.cancel(rng.choice(list(self.responses.values())))
        if rng.random() < 0.3:
            for request in self.journal.take_unvalidated():
                self.journal.accept(request)
        for response in self.responses.values():
            if response.stream and not response.stream.ended and rng.random() < 0.6:
                self.record(response)
        if self.storm and rng.random() < 0.07:
            self.kill()
        elif rng.random() < 0.5:
            self.commit()

    def create(self, response):
        response.submit(self.journal, checkpoint := Checkpoint(), [], response.seed)
        turn = records.Turn(response.id, "", [], [])
        records.add_running(self.tables, turn, {}, checkpoint, response.recorder.first())
        self.responses[response.id] = response

    def cancel(self, response):
        records.stop(self.tables, response.id, "", None)
        response.is_cancelled = True
        if response.stream:
            response.stream.close()

    def record(self, response):
        try:
            result = response.stream.poll()
        except EngineDeadError:
            self.resume(response)
            return
        if result and (step := response.recorder.next(result)):
            if result.finished:
                records.finish(self.tables, response.id, "", step)
            else:
                records.add_step(self.tables, response.id, "", response.recorder.count - 1, step)

    def resume(self, response):
        _, checkpoint, steps = records.unfinished(self.tables, response.id, "")
        answer = checkpoint.answer_so_far
        self.marks["resumed from tokens"] += bool(answer)
        self.marks["resumed at its end"] += len(answer) == response.undisturbed()[1]
        self.marks["resumed after a call"] += any("call_id" in each.get("item", ()) for each in response.seen)
        response.submit(self.journal, checkpoint, steps, seed=self.rng.getrandbits(32))

    def commit(self):
        """Only now do clients get the results of their operations."""
        self.db.executescript("BEGIN")  # which first commits
        for each in self.responses.values():
            each.is_accepted = True
            if each.next_step is not None and self.rng.random() < 0.7:
                step = each.next_step * (self.rng.random() < 0.8)  # a new connection starts from the first
                events, each.next_step = records.events(self.tables, each.id, "", step, len(each.seen) - 1)
                each.seen += events

    def kill(self):
        self.marks["server killed"] += 1
        self.db.execute("ROLLBACK")
        self.db.execute("BEGIN")
        self.responses = {name: each for name, each in self.responses.items() if each.is_accepted}
        self.journal = Journal(max_sent=20, budget_bytes=10**6)
        self.supervisor = Supervisor(self.journal, self.supervisor.config)
        self.worker = self.memory = None
        for response in self.responses.values():
            response.stream = None
        for name in self.tables.unfinished("response", ""):
            self.resume(self.responses[name])


def simulate(seed):
    """Counts of the rare events that the run reached."""
    try:
        return KilledWorld(seed).run()
    except Exception as error:
        error.add_note(f"The seed of the simulator with server kills was {seed}.")
        raise
