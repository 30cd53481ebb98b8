"""What the tests of the caches on disk share."""

import random
from pathlib import Path

from outlast import SamplingParams

PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=12, logprobs=3, ignore_eos=True)


def prompt(seed, length=300):
    return random.Random(seed).choices(range(4, 500), k=length)


def run(llm, token_ids, params=PARAMS, **options):
    """The answer with its logprobs, and how many tokens came from the prefix cache."""
    [output] = llm.generate({"prompt_token_ids": token_ids}, params, use_tqdm=False, **options)
    return output.outputs, output.num_cached_tokens


def files(state, kind):
    """The finished files, with the most recently used first: of one prompt's blocks, that is its first."""
    found = (path for path in Path(state).glob(f"caches/{kind}/*/*") if path.name != "unfinished")
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


def count(state, kind):
    return sum(path.name != "unfinished" for path in Path(state).glob(f"caches/{kind}/*/*"))


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
