"""Makes a real worker write given replies, as far as its grammar allows. injection/sitecustomize.py loads this."""

import json
import os
from dataclasses import replace
from pathlib import Path

VARIABLE = "OUTLAST_TEST_PUPPET"


class Puppet:
    """The test's side. While the script is empty, the model speaks for itself."""

    def __init__(self, script, tokenizer):
        self.script, self._tokenizer = script, tokenizer
        self.say()

    def say(self, *replies):
        """Queues replies. Each new sequence takes the next reply."""
        encoded = [self._tokenizer.encode(reply, add_special_tokens=False) for reply in replies]
        self.script.write_text(json.dumps([[*ids, self._tokenizer.eos_token_id] for ids in encoded]))


def install():
    from outlast.common.ipc.sequence_params import Sampling
    from outlast.worker.execution import sampling

    script, taken, original = Path(os.environ[VARIABLE]), {}, sampling.next_token

    def next_token(sequence, position):
        row = original(sequence, position)
        if sequence.id and sequence.id not in taken:  # 0 is the worker's probe
            taken[sequence.id], *rest = json.loads(script.read_text()) or [[]]
            if taken[sequence.id]:
                script.write_text(json.dumps(rest))
        token = taken.get(sequence.id, [])[position + 1 - sequence.params.prompt_length :][:1]
        is_forced = row.settings is not sequence.params.sampling
        return replace(row, settings=Sampling(allowed_token_ids=tuple(token))) if token and not is_forced else row

    sampling.next_token = next_token
