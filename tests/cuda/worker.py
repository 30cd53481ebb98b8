"""A worker's parts in this process, on a real or fake GPU of the test's choice."""

from unittest import mock

from msgspec.structs import replace

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker import startup
from outlast.worker.stepper import Stepper
from tests.support.checkpoints import VOCAB_SIZE, reference_logprobs
from tests.support.divergence import FLOAT32_LIMIT, PROMPT
from tests.support.rig import new_progress

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def build_worker(gpu, model, changes=None, progress=None, **args):
    """`changes` are to the worker's config, as an engine would make them."""
    with mock.patch("outlast.api.resolving.placement.choose_backend", return_value="cuda"):
        config = settings.resolve(EngineArgs(model, **args)).worker
    config = replace(config, **changes or {})
    with mock.patch("outlast.backends.cuda.gpu.Gpu", return_value=gpu):
        return startup.build(config, progress or new_progress(), -1, -1, lambda share: None)


def answer(parts, adds):
    """Runs the requests to their end, and returns every update in order."""
    steps = []
    stepper = Stepper(parts.scheduler, parts.runner, overlaps=True, set_spans=lambda spans: None, send=steps.append)
    parts.scheduler.apply_commands(adds)
    while not stepper.is_idle:
        stepper.step()
    return [update for step in steps for update in step.updates]


def assert_matches(worker, reference, lengths, limit=FLOAT32_LIMIT):
    """Prompts of these lengths run together, and each gets three tokens."""
    prompts = {1 + at: PROMPT[at : at + size] for at, size in enumerate(lengths)}
    adds = [
        Add(key, prompt, SequenceParams(prompt_length=len(prompt), max_length=len(prompt) + 3, logprobs=VOCAB_SIZE))
        for key, prompt in prompts.items()
    ]
    for update in (updates := [each for each in answer(worker, adds) if each.token_ids]):
        [token_id], [score], history = update.token_ids, update.scores, prompts[update.sequence_id]
        expected = reference_logprobs(reference, history)[-1].numpy()
        assert abs(expected[score.top_ids] - score.top_logprobs).max() < limit
        prompts[update.sequence_id] = [*history, token_id]
    assert len(updates) == 3 * len(lengths)
