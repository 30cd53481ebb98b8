"""BERT, and the encoders that differ from it in names and positions: DistilBERT, RoBERTa, XLM-R and MPNet."""

import functools
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec import structs

from outlast.backends.protocol import RelativeBias
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.encoder import EncoderFamily, PostNormEncoder, PostNormLayer
from outlast.models.family import prefix_before
from outlast.models.layers.blocks import EncoderAttention, Mlp, mlp_of
from outlast.models.pooler import Dense, Head


class Names(NamedTuple):
    """A checkpoint's module names. All but the first two are within a layer."""

    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    attention: str = "attention.self.query attention.self.key attention.self.value attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp: str = "intermediate.dense output.dense"
    mlp_norm: str = "output.LayerNorm"


class Bert(EncoderFamily):
    defaults = {
        "vocab_size": 30522,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "pooler_activation": "tanh",  # a GGUF file of DistilBERT is read as a BERT with another
    }
    names = Names()
    aliases: ClassVar[dict[str, str]] = {}
    """The family's own config keys, and BERT's for them."""

    def __init__(self, source: ModelSource) -> None:
        config = {self.aliases.get(name, name): value for name, value in source.config.items()}
        super().__init__(structs.replace(source, config=config))

    def describe(self) -> PostNormEncoder:
        checks.one_of("is_decoder in config.json", bool(self.config.get("is_decoder")), (False,))
        prefix, names, types = self.prefix(), self.names, self.config["type_vocab_size"]
        embedding = Matrix.of({f"{prefix}embeddings.word_embeddings": self.config.size("vocab_size")}, self.hidden_size)
        norm, layers = self.norm(prefix + names.embedding_norm), []
        for index in range(self.layer_count()):
            name = f"{prefix}{names.layers}.{index}"
            layers.append(
                PostNormLayer(
                    attention_norm=norm,
                    attention=self.attention(name, index),
                    mlp_norm=self.norm(f"{name}.{names.attention_norm}"),
                    mlp=self.mlp(name),
                )
            )
            norm = self.norm(f"{name}.{names.mlp_norm}")
        return PostNormEncoder(
            embedding=embedding,
            position_embedding=self.position_embedding(),
            type_embedding=self.table(f"{prefix}embeddings.token_type_embeddings", types) if types else None,
            padding_id=self.padding_id(),
            layers=tuple(layers),
            final_norm=norm,
            head=embedding,
            context_length=self.context_length(),
        )

    def prefix(self) -> str:
        return prefix_before(self.source, "embeddings.word_embeddings.", "")

    def position_embedding(self) -> Matrix | None:
        name = "position_embedding_type"
        checks.one_of(f"{name} in config.json", self.config.get(name) or "absolute", ("absolute",))
        return self.table(f"{self.prefix()}embeddings.position_embeddings", super().context_length())

    def padding_id(self) -> int | None:
        return None

    def context_length(self) -> int:
        padding_id = self.padding_id()
        return super().context_length() - (0 if padding_id is None else padding_id + 1)

    def norm(self, name: str, size: int | None = None) -> Norm:
        return self.layer_norm(name, self.config.number("layer_norm_eps"))

    def attention(self, name: str, index: int) -> EncoderAttention:
        return self.encoder_attention(name, self.names.attention, bias=True)

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        sizes = self.hidden_size, self.config.size("intermediate_size"), self.hidden_size
        return mlp_of(name, self.names.mlp, sizes, self.activation())

    def classifier(self, labels: int) -> Head:
        hidden = self.hidden_size
        activation = checks.one_of("pooler_activation", self.config["pooler_activation"], ("tanh", "relu"))
        first = Dense.of(f"{self.prefix()}pooler.dense", hidden, hidden, activation)
        return first, Dense.of("classifier", labels, hidden)


class DistilBert(Bert):
    defaults = {"type_vocab_size": 0, "activation": None, "n_heads": None, "n_layers": None}
    names = Names(
        layers="transformer.layer",
        attention="attention.q_lin attention.k_lin attention.v_lin attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp="ffn.lin1 ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    aliases = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "activation": "hidden_act",
    }

    def classifier(self, labels: int) -> Head:
        hidden = self.hidden_size
        return Dense.of("pre_classifier", hidden, hidden, "relu"), Dense.of("classifier", labels, hidden)


class Roberta(Bert):
    defaults = {"pad_token_id": 1}

    def padding_id(self) -> int:
        most = self.config.size("max_position_embeddings") - 3
        return checks.integer("pad_token_id in config.json", self.config["pad_token_id"], 0, most)

    def classifier(self, labels: int) -> Head:
        hidden = self.hidden_size
        return Dense.of("classifier.dense", hidden, hidden, "tanh"), Dense.of("classifier.out_proj", labels, hidden)


class Mpnet(Roberta):
    defaults = {"type_vocab_size": 0, "relative_attention_num_buckets": 32}
    names = Names(
        attention="attention.attn.q attention.attn.k attention.attn.v attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def padding_id(self) -> int:
        return 1  # whatever the config says

    def attention(self, name: str, index: int) -> EncoderAttention:
        return replace(super().attention(name, index), bias=self._bias)

    @functools.cached_property
    def _bias(self) -> RelativeBias:
        """T5's buckets, 16 to each side: 8 for single distances, and then wider ones up to a distance of 128."""
        count = self.config.size("relative_attention_num_buckets")
        checks.integer("relative_attention_num_buckets in config.json", count, 32)
        name = f"{self.prefix()}encoder.relative_attention_bias.weight"
        distances = np.arange(1 - self.context_length(), self.context_length())
        first_distances = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]  # of each bucket after the first
        buckets = np.searchsorted(first_distances, abs(distances), side="right") + 16 * (distances < 0)
        return RelativeBias(Vector(((name, count * self.heads),), shape=(count, self.heads)), tuple(buckets.tolist()))
