"""Measures how many schemas of JSONSchemaBench are accepted, and whether any answer that is let through is invalid.

python -m benchmarks.schemas FOLDER [--sample 1500] [--seed 0] [--answers 2]

FOLDER is the `data` folder of github.com/guidance-ai/jsonschemabench. No model runs. An answer is a random walk over
the bytes that the grammar allows, which finds far more of a grammar's corners than a model does. The judge is the
`jsonschema` package with the original schema, and shares no code with Outlast's validator.

With that repository's `maskbench/data` as FOLDER, its valid and invalid examples are also tried as answers.
"""

import argparse
import json
import random
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import referencing
from llguidance import LLMatcher, LLTokenizer

from outlast import EngineGenerateError, InvalidInputError, StructuredOutputsParams
from outlast.frontend.grammar.constraints import Enforcement, Enforcer
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.outputs.validation import Validator

BYTES = LLTokenizer("byte")
MAX_ANSWER_BYTES = 4000
_STOPPED = "invalid examples stopped"


class ByteTokenizer:
    """What the frontend needs of a tokenizer, for a vocabulary of single bytes."""

    size, added_text_ids, markers = BYTES.vocab_size, (), dict[str, int]()

    def to_json(self) -> str:
        return ""

    def token_bytes(self, token_id: int) -> bytes:
        return bytes([token_id])


class Frontend:
    """The engine's own way from a constraint to a grammar, and from an answer to a verdict."""

    def __init__(self) -> None:
        self._tokenizer: Any = ByteTokenizer()
        self.grammars = Grammars(self._tokenizer, BYTES.vocab_size, frozenset([BYTES.eos_token]))
        self._validator = Validator(self.grammars.sandbox, self._tokenizer, frozenset([BYTES.eos_token]))

    def enforce(self, **constraint: Any) -> Enforcement:
        return Enforcer(self.grammars, self._tokenizer, {}).of_answer(StructuredOutputsParams(**constraint), "it")

    def miss(self, enforced: Enforcement, text: str) -> str | None:
        try:
            if enforced.validation:
                self._validator.validate(enforced.validation, [[*text.encode(), BYTES.eos_token]])
        except EngineGenerateError as error:
            return str(error)
        return None


def matcher_for(enforced: Enforcement) -> LLMatcher:
    return LLMatcher(BYTES, enforced.lark, log_level=0)


def allows(start: LLMatcher, text: str) -> bool:
    tokens = [*text.encode(), BYTES.eos_token]
    return start.validate_tokens(tokens) == len(tokens)


def random_answer(start: LLMatcher, rng: random.Random) -> str | None:
    """Walks the grammar, ever keener to close what is open. Returns None if the answer does not end."""
    matcher, written = start.deep_copy(), bytearray()
    while len(written) < MAX_ANSWER_BYTES:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[:128]).tolist() or np.flatnonzero(mask[:255]).tolist()
        closes = rng.random() < 0.15 + len(written) / 500
        if matcher.is_accepting() and (closes or not allowed):
            return written.decode()
        if not allowed or matcher.is_error():
            raise RuntimeError((matcher.get_error() or "no byte is allowed").partition("\n")[0])
        closer = next((byte for byte in b'}]",' if mask[byte]), None) if closes and len(allowed) < 64 else None
        written.append(closer or (ord('"') if closes and mask[ord('"')] else rng.choice(allowed)))
        matcher.consume_token(written[-1])
    return None


def judge(schema: dict[str, Any], text: str) -> str | None:
    """Returns why the answer is invalid, if it is. An empty registry keeps `jsonschema` from fetching anything."""
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = kind(
        schema, registry=referencing.Registry(), format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )
    error = next(validator.iter_errors(json.loads(text)), None)
    return error and f"{error.validator} at {error.json_path}: {error.message[-150:]}"


def outcomes(frontend: Frontend, path: Path, answers: int, rng: random.Random) -> list[tuple[str, str]]:
    """Returns what became of a schema and of each answer, with the details."""
    document = json.loads(path.read_text())
    has_examples = isinstance(document, dict) and document.keys() >= {"schema", "tests"}
    schema, examples = (document["schema"], document["tests"]) if has_examples else (document, [])
    try:
        enforced = frontend.enforce(json=schema, disable_any_whitespace=True)
    except InvalidInputError as error:
        return [("schemas refused", str(error))]
    if (start := matcher_for(enforced)).is_error():  # as the worker would find
        return [("schemas refused", start.get_error().partition("\n")[0])]
    found = [("schemas accepted, with validation" if enforced.validation else "schemas accepted, by grammar alone", "")]
    for example in examples:
        text = json.dumps(example["data"], ensure_ascii=False, separators=(",", ":"))
        if not allows(start, text):
            found.append(("valid examples outside the grammar", "-") if example["valid"] else (_STOPPED, ""))
        elif miss := frontend.miss(enforced, text):
            found.append(("valid examples reported as errors", miss) if example["valid"] else (_STOPPED, ""))
        else:
            found.append(
                ("valid examples let through", "") if example["valid"] else ("INVALID examples let through", "-")
            )
    for _ in range(answers):
        try:
            text = random_answer(start, rng)
        except RuntimeError as error:
            found.append(("answers that the grammar fails on", str(error)))
            continue
        if text is None:
            found.append(("answers unfinished", ""))
            continue
        try:
            miss, fault = frontend.miss(enforced, text), judge(schema, text)
        except Exception as error:
            found.append(("answers that the judge cannot read the schema of", repr(error)[:150]))
            continue
        if miss:
            found.append(
                ("answers reported as errors", "") if fault else ("answers reported as errors, yet valid", miss)
            )
        else:
            found.append(("answers INVALID", fault) if fault else ("answers valid", ""))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--answers", type=int, default=2, help="for each schema")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the judge's, about the schemas' patterns
    frontend, counts = Frontend(), Counter[str]()
    for path in random.Random(args.seed).sample(sorted(args.folder.rglob("*.json")), args.sample):
        for outcome, detail in outcomes(frontend, path, args.answers, random.Random(f"{args.seed} {path.name}")):
            counts[outcome] += 1
            if detail:
                print(f"{path.relative_to(args.folder)}: {outcome}: {re.sub(r'[^ -~]', '?', detail)}", flush=True)
    frontend.grammars.sandbox.close()
    for outcome, count in sorted(counts.items()):
        print(f"{count:6,} {outcome}")
    print(f"{1 - counts['schemas refused'] / args.sample:.1%} of the schemas are accepted")


if __name__ == "__main__":
    main()
