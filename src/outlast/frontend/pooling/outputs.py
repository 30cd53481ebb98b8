"""What pooling requests return, with vLLM's classes and fields."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from outlast.backends.batch import Floats

Output = TypeVar("Output")
FinalActivation: TypeAlias = Literal["identity", "normalize", "sigmoid", "softmax", "tanh"]


class Finishing(NamedTuple):
    """What the engine does to a worker's vector."""

    activation: FinalActivation = "identity"
    dimensions: int | None = None  # it is first cut to this many

    def apply(self, vector: bytes) -> Floats:
        values = np.frombuffer(vector, np.float32)[: self.dimensions].astype(np.float64)
        match self.activation:
            case "normalize":
                values /= max(np.square(values).sum() ** 0.5, 1e-12)
            case "sigmoid":
                values = np.exp(-np.logaddexp(0, -values))
            case "softmax":
                values = np.exp(values - np.logaddexp.reduce(values))
            case "tanh":
                values = np.tanh(values)
        return values.astype(np.float32)


@dataclass(eq=False)
class PoolingOutput:
    data: Floats
    """A NumPy vector, where vLLM has a PyTorch tensor."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @staticmethod
    def from_base(pooling_output: PoolingOutput) -> "EmbeddingOutput":
        return EmbeddingOutput(pooling_output.data.tolist())

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ClassificationOutput:
    probs: list[float]

    @staticmethod
    def from_base(pooling_output: PoolingOutput) -> "ClassificationOutput":
        return ClassificationOutput(pooling_output.data.tolist())

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float

    @staticmethod
    def from_base(pooling_output: PoolingOutput) -> "ScoringOutput":
        return ScoringOutput(pooling_output.data.item())


@dataclass
class _Result(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool


class PoolingRequestOutput(_Result[PoolingOutput]):
    def fields_with(self, outputs: Output) -> tuple[str, Output, list[int], int, bool]:
        return self.request_id, outputs, self.prompt_token_ids, self.num_cached_tokens, self.finished


class EmbeddingRequestOutput(_Result[EmbeddingOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput) -> "EmbeddingRequestOutput":
        return EmbeddingRequestOutput(*base.fields_with(EmbeddingOutput.from_base(base.outputs)))


class ClassificationRequestOutput(_Result[ClassificationOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput) -> "ClassificationRequestOutput":
        return ClassificationRequestOutput(*base.fields_with(ClassificationOutput.from_base(base.outputs)))


class ScoringRequestOutput(_Result[ScoringOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput) -> "ScoringRequestOutput":
        return ScoringRequestOutput(*base.fields_with(ScoringOutput.from_base(base.outputs)))
