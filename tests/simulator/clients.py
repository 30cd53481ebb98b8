"""Random requests, each with a reader that knows what an undisturbed run gives."""

from array import array

from outlast.common.errors import EngineDeadError, EngineGenerateError, InvalidInputError
from outlast.common.fair_queue import Share
from outlast.common.ipc.sequence_params import SequenceParams, Tile
from outlast.common.ipc.worker_config import Adapter
from outlast.engine.request import Request
from outlast.engine.search import Samples
from outlast.engine.stream import Stream
from outlast.frontend.outputs.types import RequestMetrics
from outlast.frontend.request import OutputParams, PreparedRequest, Prompt
from outlast.frontend.resolver import footprint
from outlast.frontend.sampling_params import RequestOutputKind, SamplingParams
from outlast.worker.execution.sampling import uniform
from tests.simulator.fakes import CRASHES, EOS, GIVES_NAN, HANGS, VOCAB_SIZE, Letters, entries, entry, logprob, predict

TILE_TOKENS = 7
POISONS = (CRASHES, HANGS, GIVES_NAN)


def random_client(rng, stems, abort, with_tiles):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(1, VOCAB_SIZE), k=rng.randint(1, 6))
    if rng.random() < 0.08:
        prompt[rng.randrange(len(prompt))] = rng.choice(POISONS)
    return Client(
        rng,
        abort,
        prompt,
        Share(rng.randrange(2), rng.randrange(4)),
        priority=rng.choice([0, 0, -1, 1]),
        adapter=Adapter("", rng.choice([b"a", b"b", b"c"])) if rng.random() < 0.3 else None,
        with_tiles=with_tiles,
        n=rng.choice([1, 1, 1, 3]),
        max_tokens=rng.randint(1, 20),
        stop=rng.choice([[], [], ["q"], ["bc", "z"]]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )


class Client:
    def __init__(self, rng, abort, prompt, share, priority=0, adapter=None, with_tiles=False, **params):
        self.adapter, self.with_tiles, self.share, self.priority = adapter, with_tiles, share, priority
        self.prompt, self.poison = prompt, set(prompt) & set(POISONS)
        self.params = SamplingParams(output_kind=RequestOutputKind.DELTA, **params)
        self.stop_ids = frozenset([] if self.params.ignore_eos else [EOS])
        self.name, self.seed = rng.choice("ab"), rng.getrandbits(32)
        # Half are prepared on arrival, as by the server, and half when their turn comes.
        waiting = Prompt(token_ids=prompt, request_id=self.name, priority=priority, share=share), self.params
        given = (self.prepare(), None) if self.seed % 2 else waiting
        self.request = Request(*given, lambda prepared: Samples(prepared, Letters()), RequestMetrics(0))
        self.stream = Stream(self.request, abort)
        self.aborted = False
        self.error = self.prompt_logprobs = None
        self.choices = [{"ids": [], "text": "", "end": None} for _ in range(self.params.n)]

    def prepare(self):
        blank = {"grid": (1, TILE_TOKENS), "pixels": b"", "shape": (), "scales": (), "offsets": (), "digest": b""}
        starts = range(0, len(self.prompt) - TILE_TOKENS, 13) if self.with_tiles else ()
        params = SequenceParams(
            adapter=self.adapter,
            cache_salt=self.adapter.digest if self.adapter else b"",
            cache_owner="",
            grammar="any" if self.seed % 16 < 2 else None,
            prompt_length=len(self.prompt),
            max_length=len(self.prompt) + (self.params.max_tokens or 4095),
            has_max_tokens=bool(self.params.max_tokens),
            stop_token_ids=self.stop_ids,
            seed=self.seed,
            prompt_logprobs=self.params.prompt_logprobs,
            priority=self.priority,
            tiles=tuple(Tile(start=start, **blank) for start in starts),
        )
        return PreparedRequest(
            request_id=self.name,
            share=self.share,
            token_ids=array("i", self.prompt).tobytes(),
            sequence=params,
            output=OutputParams(
                n=self.params.n, width=self.params.n, kind=self.params.output_kind, stop=tuple(self.params.stop)
            ),
            footprint=footprint(self.params, len(self.prompt)),
        )

    def read(self):
        try:
            output = self.stream.poll()
        except (EngineDeadError, EngineGenerateError, InvalidInputError) as error:
            self.error = error
            return
        if output:
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
            for part in output.outputs:
                choice = self.choices[part.index]
                assert choice["end"] is None, "a choice went on after its end"
                choice.update(
                    ids=choice["ids"] + part.token_ids, text=choice["text"] + part.text, end=part.finish_reason
                )

    def expected(self, index):
        values, ids, text = entries(self.prompt), [], ""
        while len(ids) < self.params.max_tokens:
            ids.append(predict(values, uniform(self.seed + index, len(values))))
            values.append(entry(values[-1], ids[-1]))
            if ids[-1] in self.stop_ids:
                return {"ids": ids, "text": text, "end": "stop"}
            text += chr(97 + ids[-1]) * (ids[-1] != EOS)
            for stop in self.params.stop:
                if text.endswith(stop):
                    return {"ids": ids, "text": text.removesuffix(stop), "end": "stop"}
        return {"ids": ids, "text": text, "end": "length"}

    def verify(self, *, had_outage, smallest_pool):
        assert self.stream.ended, "a request never ended"
        if isinstance(self.error, EngineDeadError):
            assert had_outage, "a request failed although workers could start"
        elif isinstance(self.error, InvalidInputError):
            assert len(self.prompt) > smallest_pool, "a prompt that fits was refused"
        elif not self.aborted:
            assert bool(self.error) == bool(self.poison), f"the wrong request was blamed: {self.error}"
        elif self.error:
            assert self.poison, f"an innocent request failed: {self.error}"

        for index, choice in enumerate(self.choices):
            expected = self.expected(index)
            assert choice["ids"] == expected["ids"][: len(choice["ids"])], "tokens were lost, repeated or changed"
            filled_pool = choice["end"] == "length" and len(self.prompt) + len(choice["ids"]) > smallest_pool
            if not (self.error or filled_pool or (self.aborted and choice["end"] == "abort")):
                assert choice == expected, "an answer ended early or has the wrong text"
        if self.params.prompt_logprobs is not None and not (self.error or self.aborted):
            got = [at[token].logprob for at, token in zip(self.prompt_logprobs[1:], self.prompt[1:], strict=True)]
            assert got == list(map(logprob, entries(self.prompt), self.prompt[1:])), "prompt logprobs are wrong"
