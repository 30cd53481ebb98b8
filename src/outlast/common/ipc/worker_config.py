"""What a worker loads, and how it is set up."""

from typing import Any, Literal

from msgspec import Struct


class StoredTensor(Struct, frozen=True, array_like=True):
    path: str
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class ModelSource(Struct, frozen=True):
    """A model resolved to local files and plain data."""

    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    family: str = ""  # an import path
    max_model_len: int | None = None  # once it is settled; some models scale their positions by it
    is_dummy: bool = False  # its weights are random, and it has no tensors
    versions: dict[str, tuple[int, ...]] = {}  # of each file, when its tensors were listed
    is_text_only: bool = False  # it gets no images, so its vision encoder is not loaded


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The first message to a worker."""

    model: ModelSource
    backend: Literal["native", "torch", "cuda"]
    dtype: str
    quantization: str | None
    instruction_set: str | None
    threads: int
    cpus: tuple[int, ...] = ()  # to bind to; empty for any
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    max_adapters: int = 0  # in one step
    memory_bytes: int  # all of the host's that the worker may take
    gpu_share: float = 1.0  # of the card's memory
    uses_graphs: bool = True
    speculates: bool = True
    cache_bytes: int | None  # as the user asked
    cache_blocks: int | None = None  # settled by the first worker, and then kept
    identity: bytes = b""  # of the model; likewise
    weight_files: dict[str, int] = {}  # by path: inherited descriptors, which outlast a file's being replaced
    state_share: float = 1.0  # of the slots that would fit; less once memory has run out
    least_step_tokens: int = 1  # what max_step_tokens may shrink to then


class Adapter(Struct, frozen=True):
    """A LoRA adapter: its folder, and the content that the folder must have."""

    folder: str
    stamp: bytes  # a digest of its files
