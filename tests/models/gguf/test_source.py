"""What a well-formed file's metadata and tensors must say for the model to run."""

import msgspec
import numpy as np
import pytest

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource, StoredTensor
from outlast.models.families import built_in_path
from outlast.models.loading.gguf.header import Header, read_header
from outlast.models.loading.gguf.reader import GgufCheckpoint
from outlast.models.loading.gguf.source import describe_gguf
from outlast.models.loading.tensor_files import TensorReader
from outlast.models.registry import describe
from tests.models.gguf.test_layer_kinds import USUAL, save_and_convert
from tests.models.gguf.test_text_families import save
from tests.support.converter import convert, rewrite
from tests.support.published import llama_cpp_source

pytestmark = pytest.mark.slow

FUZZED = ("llama 3.1", "qwen3_5_moe_text", "gemma4_text with experts", "gpt_oss", "phi3 long")


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folders = {variant: save(tmp_path_factory.mktemp("model"), variant) for variant in FUZZED}
    return {variant: read_header(convert(folder, f"{folder}/m.gguf", "Q8_0")) for variant, folder in folders.items()}


def changed(header, metadata=None, tensors=None):
    """A change to None removes the entry."""
    both = header.metadata | (metadata or {}), header.tensors | (tensors or {})
    return Header(header.path, *({key: value for key, value in each.items() if value is not None} for each in both))


def load(*headers):
    """Reads every weight, from a source that has been sent to a worker."""
    described = describe_gguf(headers)
    source = ModelSource(described.config, described.tensors, built_in_path(described.config["model_type"]))
    _, model = describe(source := msgspec.msgpack.decode(msgspec.msgpack.encode(source), type=ModelSource))
    reader = GgufCheckpoint(source, model, (shares := []).append, TensorReader())
    for weight in model.weights():
        list(reader.read(weight))
    assert shares[-1] == 1
    return reader.identity()


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.* pick one of bert, deepseek2"),
        ({"general.architecture": None}, "lacks general.architecture"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"split.count": 3, "split.no": 1}, "is part 2 of 3"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 2**31}, "llama.block_count = 2147483648"),
        ({"llama.block_count": 1}, r"unexpected tensors \(9, such as blk.1.attn_k"),
        ({"llama.block_count": 3}, r"lacks tensors \(9, such as model.layers.2"),
        ({"llama.feed_forward_length": 128}, r"gate_proj.weight has the shape \[160, 96\] instead of \[128, 96\]"),
        ({"llama.attention.head_count_kv": np.array([2, 1])}, r"head_count_kv = \[2, 1\]"),
        ({"llama.attention.value_length": 16}, "value_length = 16"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.attention.causal": False}, "causal = False, which Outlast does not implement"),
        ({"llama.logit_scale": 0.5}, "logit_scale = 0.5, which"),
        ({"llama.pooling_type": 7}, "pooling_type = 7, where"),
        ({"llama.rope.scaling.type": "ntk"}, "'ntk', where Outlast needs 'linear' or"),
        ({"llama.rope.scaling.factor": 2.0}, "beside a tensor of RoPE factors"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
    ],
)
def test_what_cannot_be_served_rightly_is_refused_by_name(headers, metadata, cause):
    with pytest.raises(InvalidInputError, match=cause):
        load(changed(headers["llama 3.1"], metadata))


def test_keys_that_change_nothing_are_accepted(headers):
    harmless = {"llama.attention.causal": True, "llama.expert_count": 0, "llama.rope.scaling.type": "none"}
    header = changed(headers["llama 3.1"], harmless | {"quantize.imatrix.file": "x", "general.license": "mit"})
    assert describe_gguf([header]).config == describe_gguf([headers["llama 3.1"]]).config


def test_a_tensor_that_the_family_does_not_read_is_refused(headers):
    header = headers["llama 3.1"]
    with pytest.raises(InvalidInputError, match=r"unexpected tensors .*q_norm"):
        load(changed(header, tensors={"blk.0.attn_q_norm.weight": header.tensors["output_norm.weight"]}))


@pytest.mark.parametrize(
    ("name", "layers"), [("llama-spm", 32), ("llama-bpe", 32), ("phi-3", 32), ("qwen2", 32), ("gemma-4", 30)]
)
def test_the_metadata_of_published_files_is_understood(name, layers):
    """The vocabulary files keep their models' metadata, as the converters of several years wrote it."""
    header = read_header(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf")
    shapes = {"token_embd.weight": (1000, 1)} | ({"rope_freqs.weight": (256,)} if name == "gemma-4" else {})
    tensors = {name: StoredTensor("", 0, "F32", shape) for name, shape in shapes.items()}
    config = describe_gguf([changed(header, tensors=tensors)], dummy=True).config
    assert len(describe(ModelSource(config, {}, built_in_path(config["model_type"])))[1].layers) == layers


def test_a_vocabulary_alone_is_refused():
    with pytest.raises(InvalidInputError, match="has no tensors"):
        describe_gguf([read_header(llama_cpp_source() / "models" / "ggml-vocab-llama-spm.gguf")])


def test_sampling_defaults_and_end_tokens_are_read(headers):
    sampling = {"temp": float(np.float32(0.6)), "top_k": 20, "penalty_repeat": 1.25, "mirostat": 0}
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()} | {
        "tokenizer.ggml.eot_token_id": 3
    }
    config = describe_gguf([changed(headers["llama 3.1"], metadata)]).generation_config
    assert config == {"eos_token_id": [1, 3], "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.25}


def test_the_identity_follows_the_weights(headers, tmp_path):
    header = headers["llama 3.1"]
    copy = rewrite(header.path, tmp_path / "copy.gguf", metadata={"general.name": "another name"})
    other = rewrite(header.path, tmp_path / "other.gguf", tensors={"output_norm.weight": np.ones(96)})
    assert load(read_header(copy)) == load(header) != load(read_header(other))


def test_a_vector_may_be_quantized(headers, tmp_path):
    header, block = headers["llama 3.1"], np.float16(0.5).tobytes() + bytes(range(32))
    blocks = {"output_norm.weight": ("Q8_0", np.frombuffer(3 * block, np.uint8))}
    described = describe_gguf([read_header(rewrite(header.path, tmp_path / "m.gguf", tensors=blocks))])
    _, model = describe(source := ModelSource(described.config, described.tensors, built_in_path("llama")))
    [(_, values)] = GgufCheckpoint(source, model, lambda share: None, TensorReader()).read(model.final_norm.weight)
    assert values.tolist() == 3 * [value / 2 for value in range(32)]


@pytest.mark.parametrize("count", [120, pytest.param(None, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("variant", FUZZED)
def test_any_wrong_value_or_shape_loads_or_is_refused_in_one_line(headers, variant, count):
    fuzz(headers[variant], count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", USUAL)
def test_so_does_one_in_a_model_with_other_kinds_of_layers(tmp_path, name):
    fuzz(read_header(save_and_convert(tmp_path, name)[0]), None)


def fuzz(header, count):
    rng = np.random.default_rng(0)
    values = [None, 0, 1, 3, 7, -1, 2**31 - 1, 2**63, 0.5, float("nan"), True, "a\nb", [], ["a"], np.array([1, 0])]
    keys = [key for key in header.metadata if not key.startswith(("general.", "tokenizer."))]
    cases = [{"metadata": {key: value}} for key in keys for value in values]
    for name, tensor in header.tensors.items():
        shapes = tensor.shape[::-1], tensor.shape[-1:], (1, *tensor.shape), (1,), (1, 1)
        cases += [{"tensors": {name: StoredTensor(tensor.path, 0, "F16", shape)}} for shape in shapes]
        cases.append({"tensors": {name: None}})
    messages = []
    for at in rng.permutation(len(cases))[:count]:
        try:
            load(changed(header, **cases[at]))
        except InvalidInputError as error:
            messages.append(str(error))
    assert len(messages) > 60
    assert all("\n" not in message and len(message) < 500 for message in messages)
