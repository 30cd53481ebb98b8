"""transformers' model types: each gives transformers' own logprobs, or is refused."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from outlast import InvalidInputError
from outlast.models.registry import describe, has_family
from outlast.worker.loading import loader
from tests.fallback.tiny import build, largest_error, needs_transformers_5, resolve, save_tiny, tiny_config
from tests.support import published
from tests.support.divergence import FLOAT32_LIMIT
from tests.support.rig import plain_rig

pytestmark = [pytest.mark.slow, needs_transformers_5]

_LIMITS = {"gemma3n_text": 5e-4}  # its MLP keeps only the activations above a threshold, which magnifies rounding


def saved(folder, config):
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and config.get_text_config() is config
    sees = not is_causal and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return save_tiny(folder, config, AutoModelForImageTextToText if sees else AutoModelForCausalLM)


def refusal_of(folder, config):
    """Needs no weights, so the config, which is JSON, may be of any size."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config)
    try:
        resolve(folder, load_format="dummy")
    except InvalidInputError as error:
        return str(error)
    return None


# Learned positions; a window and soft caps; sinks and experts; latent attention; a vision-language model.
@pytest.mark.parametrize("model_type", ["opt", "vaultgemma", "gpt_oss", "minicpm3", "got_ocr2"])
def test_a_type_matches_transformers(tmp_path, model_type):
    changes = {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0} if model_type == "vaultgemma" else {}
    reference = saved(tmp_path, tiny_config(model_type, **changes))
    assert largest_error(build(resolve(tmp_path)), reference) < FLOAT32_LIMIT


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("jamba", {}, "recurrent or convolution layer"),
        ("bloom", {}, "do not use transformers' attention interface"),
        ("falcon", {"alibi": True}, "bias"),
        ("bart", {"is_encoder_decoder": True}, "it is an encoder-decoder"),
        ("bart", {}, "positions that do not come from position_ids"),
        ("bert", {"is_decoder": False}, "bidirectional"),
        ("llama4_text", {}, "chunked_attention"),
        ("llama4_text", {"layer_types": 4 * ["full_attention"], "no_rope_layers": 4 * [0]}, "positions that do not"),
        ("deepseek_v32", {}, "unknown kind"),
    ],
)
def test_a_type_is_refused_without_its_weights(tmp_path, model_type, changes, reason):
    refusal = refusal_of(tmp_path, tiny_config(model_type, **changes).to_json_string(use_diff=False))
    assert reason in refusal
    assert repr(model_type) in refusal


def test_shifted_positions_are_refused_in_16_bits_too(tmp_path):
    save_tiny(tmp_path, tiny_config("roberta"))
    with pytest.raises(InvalidInputError, match="does not number its positions from zero"):
        build(resolve(tmp_path, dtype="bfloat16"))


def outcome(folder, model_type):
    """Returns the largest error, or the refusal, or None for a type that is accepted and cannot be made tiny here."""
    try:
        config = tiny_config(model_type)
    except Exception:  # each config validates in its own way
        config = None
    refusal = config and refusal_of(folder, config.to_json_string(use_diff=False))
    if not config or "its code failed" in (refusal or ""):  # perhaps only because of how it was shrunk
        return refusal_of(folder, json.dumps({"model_type": model_type}))
    if refusal:
        return refusal
    try:
        reference = saved(folder, config)
    except Exception:  # it is still large, or transformers itself cannot build it
        return None
    try:
        return largest_error(build(resolve(folder)), reference)
    except InvalidInputError as error:
        return str(error)


def sweep(tmp_path, model_types):
    outcomes = {}
    for model_type in model_types:
        outcomes[model_type] = found = outcome(tmp_path / model_type, model_type)
        shutil.rmtree(tmp_path / model_type, ignore_errors=True)
        print(model_type, found)
    errors = {name: found for name, found in outcomes.items() if isinstance(found, float)}
    assert {name: error for name, error in errors.items() if not error < _LIMITS.get(name, FLOAT32_LIMIT)} == {}
    return errors, [name for name, found in outcomes.items() if found is None]


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_every_causal_type_matches_or_is_refused(tmp_path):
    matching, unchecked = sweep(tmp_path, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert not unchecked
    assert len(matching) >= 100


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_vision_language_types_match_on_text_or_are_refused(tmp_path):
    others = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    matching, _ = sweep(tmp_path, sorted(others))
    assert len(matching) >= 30


@pytest.mark.exhaustive
def test_published_configs_without_a_family_are_sized_or_refused(tmp_path):
    sized = {}
    for path in sorted(published.model_configs().glob("*_config.json")):
        config = json.loads(path.read_text())
        if "model_type" not in config or has_family(config["model_type"]):
            continue
        config.pop("quantization_config", None)  # most are published in FP8, which alone would have them refused
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            worker = resolve(tmp_path, load_format="dummy", model_impl="auto")
        except InvalidInputError as error:
            print(path.name, error)
            assert repr(config["model_type"]) in str(error)  # noqa: PT017
        else:
            sized[path.name] = worker.model.fallback.trace.parameters
            print(path.name, sized[path.name], worker.max_model_len)
    assert sized


@pytest.mark.exhaustive
def test_a_published_config_is_sized_as_its_family_sizes_it(tmp_path):
    shutil.copy(published.model_configs() / "Qwen--Qwen3-235B-A22B_config.json", tmp_path / "config.json")
    traced, native = (resolve(tmp_path, load_format="dummy", model_impl=name) for name in ("transformers", "vllm"))
    models = [describe(each.model)[1] for each in (traced, native)]
    assert len({sum(weight.size for weight in model.weights()) for model in models}) == 1
    assert (models[0].cache_layout.groups, traced.max_model_len) == (
        models[1].cache_layout.groups,
        native.max_model_len,
    )
    with pytest.raises(InvalidInputError, match=r"The model needs 8\d\d\.\d+ GiB.*bfloat16"):
        loader.traced_sizes(models[0], traced, plain_rig().backend)
