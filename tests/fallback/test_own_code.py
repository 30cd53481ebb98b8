"""Models that come with their own code, which no list of types can vouch for."""

import pytest
from msgspec.structs import replace

from outlast import LLM, InvalidInputError
from tests.fallback.own_code import importers, save_with_own_code
from tests.fallback.tiny import build, largest_error, needs_transformers_5, resolve
from tests.support.checkpoints import edit_config
from tests.support.divergence import FLOAT32_LIMIT

pytestmark = [pytest.mark.slow, needs_transformers_5]


def test_it_runs_only_when_trusted(tmp_path, reference):
    save_with_own_code(tmp_path)
    with pytest.raises(InvalidInputError, match=r"modeling_own\.OwnForCausalLM.*--trust-remote-code"):
        LLM(tmp_path)
    assert not importers(tmp_path)
    assert largest_error(build(resolve(tmp_path, trust_remote_code=True)), reference) < FLOAT32_LIMIT
    assert importers(tmp_path)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_transformers_own_class_is_preferred(tmp_path, is_trusted):
    save_with_own_code(tmp_path)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}
    edit_config(tmp_path, model_type="llama", auto_map=classes, attn_implementation="someone/kernels")
    build(resolve(tmp_path, trust_remote_code=is_trusted))
    assert not importers(tmp_path)


def test_the_code_may_be_in_another_repository(tmp_path):
    model, elsewhere = save_with_own_code(tmp_path / "model"), save_with_own_code(tmp_path / "elsewhere")
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_config(model, auto_map={name: f"{elsewhere}--{each}" for name, each in classes.items()})
    resolve(model, trust_remote_code=True)
    assert (bool(importers(model)), bool(importers(elsewhere))) == (False, True)


def test_the_code_is_part_of_the_identity(tmp_path):
    config = resolve(save_with_own_code(tmp_path), trust_remote_code=True)
    identity = build(config).ready.identity
    with (tmp_path / "modeling_own.py").open("a") as file:
        file.write("# changed\n")
    assert build(replace(config, identity=identity)).ready.identity == identity
    assert build(resolve(tmp_path, trust_remote_code=True)).ready.identity != identity


FAULTS = {
    "options['alibi'] = self.gain": "passes alibi to attention",
    "mask = None if mask is None else mask.clone()": "another mask or bias",
    "q = q * (1 + torch.arange(rows)[:, None] // 8192)": "positions that do not come from position_ids",
    "v = v + 1e-6 * v.roll(1, 2)": r"layers\.0\.self_attn.* mixes tokens outside",
    # RoPE that is rescaled for a long batch, and an expert that has room for 32 tokens.
    "q = q * 2 if position_ids.max() > 1000 else q": "depends on the rest of its batch",
    "v = v * (torch.ones(rows, 1).cumsum(0) <= 32).to(v.dtype)": "depends on the rest of its batch",
    "q = q * 4 if attend is eager_attention_forward else q": "off those of its own forward pass",
    "import a_missing_package": "its code failed with ModuleNotFoundError.*a_missing_package",
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("line", FAULTS)
def test_what_paging_would_get_wrong_is_refused(tmp_path, line, dtype):
    with pytest.raises(InvalidInputError, match=f"'own'.*{FAULTS[line]}"):
        build(resolve(save_with_own_code(tmp_path, line), trust_remote_code=True, dtype=dtype))
