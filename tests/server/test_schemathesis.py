import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.launch import launch
from outlast.protocols.schemas import ConstraintFields

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

REFUSED = {"model", "suffix", "tools", "tool_choice", "chat_template", "mm_processor_kwargs", "logits_processors"}
REFUSED |= {"prompt_embeds", "logit_bias", "stream_options", "best_of", *ConstraintFields.model_fields}
MESSAGE = {"type": "object", "required": ["role"], "properties": {"role": {"type": "string"}, "content": {}}}
BOUNDS = {
    "integer": {"minimum": 1, "maximum": 3},
    "number": {"minimum": 0.1, "maximum": 1},
    "string": {"minLength": 1, "maxLength": 9},
    "array": {"minItems": 1, "maxItems": 2},
}


def narrowed(schema):
    """Narrows the schema to mostly valid values, since a body with one field out of range never reaches the engine."""
    if isinstance(schema, list):
        return list(map(narrowed, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {name: narrowed(value) for name, value in schema.items() if name not in REFUSED}
    if "messages" in kept:
        kept["messages"] = {"type": "array", "items": MESSAGE, "minItems": 1}
    return kept | BOUNDS.get(str(schema.get("type")), {})


def test_no_generated_request_causes_a_server_error(tiny, tmp_path):
    with launch(tiny, "--max-model-len=128") as server:
        spec = httpx.get(f"{server.url}/openapi.json").json()
        for variant in (spec, spec | {"components": narrowed(spec["components"])}):
            (tmp_path / "spec.json").write_text(json.dumps(variant))
            command = [Path(sys.executable).with_name("schemathesis"), "run", "spec.json", "--url", server.url]
            subprocess.run([*command, "--checks=not_a_server_error", "--seed=1"], cwd=tmp_path, check=True)
        metrics = server.metrics()
    assert metrics["vllm:request_success_total"] > 50
    assert metrics["outlast:worker_restarts_total"] == 0
