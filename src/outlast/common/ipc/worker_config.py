"""What a worker loads, and how it is set up."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from outlast.common.disk_cache import DiskCache
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.fallback import Fallback


class Swap(Struct, frozen=True, array_like=True):
    """Reorders an axis: from `start` on it is viewed as [any, first, second, run], and the middle two trade places."""

    first: int
    second: int
    run: int = 1
    start: int = 0


class Conversion(Struct, frozen=True, array_like=True):
    """How to get a tensor back from what llama.cpp's converter made of it."""

    pieces: tuple["StoredTensor", ...] = ()  # the tensors that it was cut into, whose rows are joined first
    rows: Swap | None = None
    columns: Swap | None = None
    scale: float = 1.0  # NVFP4's factor for the whole tensor
    added: float = 0.0  # the constant that the file has folded into a norm
    is_negative_exp: bool = False  # the file has -exp of each value


class StoredTensor(Struct, frozen=True, array_like=True):
    path: str
    offset: int
    dtype: str  # as safetensors or ggml names it
    shape: tuple[int, ...]
    conversion: Conversion | None = None


PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HeadActivation: TypeAlias = Literal["tanh", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", "relu2"]


class HeadLayer(Struct, frozen=True):
    """A dense layer that follows the pooling, or with no `inputs` a LayerNorm."""

    module: str
    outputs: int
    inputs: int = 0
    has_bias: bool = True
    activation: HeadActivation | None = None


class PoolerSource(Struct, frozen=True, kw_only=True):
    """How a pooling model turns a text's hidden states into one vector."""

    modes: tuple[PoolingMode, ...] = ()  # whose results are joined; none for the family's own
    layers: tuple[HeadLayer, ...] = ()
    labels: int = 0  # if not 0, the family's classifier follows, with this many outputs
    token_ids: tuple[int, ...] = ()  # if any, the LM head follows, for these tokens only
    contrast: tuple[float, ...] = ()  # if any, the outputs are summed with these weights


class ModelSource(Struct, frozen=True):
    """A model resolved to local files and plain data."""

    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    family: str = ""  # an import path
    max_model_len: int | None = None  # once resolved; some models' RoPE scaling depends on it
    is_dummy: bool = False  # its weights are random, and it has no tensors
    versions: dict[str, tuple[int, ...]] = {}  # each file's size, mtime and inode when its tensors were indexed
    is_text_only: bool = False  # images are disabled, so the vision encoder is not loaded
    uses_predictor: bool = False  # its multi-token prediction layer is loaded, if it has one
    fallback: Fallback | None = None  # in place of a family, for a model that runs on transformers' code
    pooler: PoolerSource | None = None  # for a model that embeds or classifies, and does not generate


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The first message to a worker."""

    model: ModelSource
    backend: Literal["native", "torch", "cuda"]
    dtype: str
    quantization: str | None
    cache_bits: int = 16
    instruction_set: str | None
    threads: int
    cpus: tuple[int, ...] = ()  # to bind to; empty for any
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    max_adapters: int = 0  # in one step
    memory_bytes: int  # the host memory that the worker may use
    gpu_share: float = 1.0  # the fraction of the GPU's memory to use
    uses_graphs: bool = True
    max_draft_tokens: int = 0  # guessed for one sequence in a step; 0 turns speculative decoding off
    draft: "WorkerConfig | None" = None  # the draft model's
    cache_bytes: int | None  # as the user asked
    cache_blocks: int | None = None  # chosen by the first worker, and kept across restarts
    disk_cache: DiskCache | None = None  # for packed weights, and for the prefix cache below the one in memory
    identity: bytes = b""  # the model's identity, also from the first worker
    weight_files: dict[str, int] = {}  # by path: inherited descriptors, which stay valid if a file is replaced
    shelves: tuple[tuple[int, int], ...] = ()  # inherited socket pairs that hold a GPU's weights and its cache
    verdict: Verdict = Verdict()  # of a GPU's self-check, as far as earlier workers got
    ranks: int = 1  # of a tensor-parallel group. `threads`, `memory_bytes` and `cache_bytes` are each rank's
    rank: int = 0
    group_fds: tuple[int, ...] = ()  # inherited: the file in which ranks meet, then sockets to the followers or leader
    cpu_layers: int | None = None  # the first layers, whose experts run on the CPU. None lets the first worker choose
    offload_bytes: int = 0  # what that choice must free on the device; 0 for as much as the model needs
    state_share: float = 1.0  # the fraction of recurrent state slots to allocate; lowered after an OOM
    min_step_tokens: int = 1  # the floor for max_step_tokens, which is also lowered after an OOM


class Adapter(Struct, frozen=True):
    """A LoRA adapter: its folder, and a digest of the content that the folder must have."""

    folder: str
    digest: bytes
