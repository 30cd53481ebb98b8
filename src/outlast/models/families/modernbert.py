"""ModernBERT: norms before each block, RoPE, a gated MLP, and mostly local attention."""

from dataclasses import replace

from outlast.backends.protocol import Rotary
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.common.ipc.worker_config import PoolingMode
from outlast.models.decoder import Layer
from outlast.models.encoder import Encoder, EncoderFamily
from outlast.models.family import prefix_before
from outlast.models.layers import rotary
from outlast.models.layers.blocks import Mlp
from outlast.models.pooler import Dense, Head


class ModernBert(EncoderFamily):
    defaults = {
        "vocab_size": 50368,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160000,
        "local_rope_theta": 10000,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        # Published configs have these, and transformers does not use them here.
        "position_embedding_type": None,
        "layer_norm_eps": None,
        "sparse_prediction": None,
        "sparse_pred_ignore_index": None,
    }

    def describe(self) -> Encoder:
        prefix = prefix_before(self.source, "embeddings.tok_embeddings.", "")
        embedding = Matrix.of({f"{prefix}embeddings.tok_embeddings": self.config.size("vocab_size")}, self.hidden_size)
        return Encoder(
            embedding=embedding,
            embedding_norm=self.norm(f"{prefix}embeddings.norm"),
            layers=tuple(self.layer(f"{prefix}layers.{index}", index) for index in range(self.layer_count())),
            final_norm=self.norm(f"{prefix}final_norm"),
            head=embedding,
            context_length=self.context_length(),
        )

    def layer(self, name: str, index: int) -> Layer:
        config, hidden = self.config, self.hidden_size
        inner, bias = config.size("intermediate_size"), bool(config.get("mlp_bias"))
        attention = self.encoder_attention(name, "attn.Wqkv attn.Wo", bool(config.get("attention_bias")))
        reach = config.size("local_attention") // 2 if self.is_local(index) else 0
        return Layer(
            attention_norm=self.norm(f"{name}.attn_norm") if index else None,
            attention=replace(attention, rotary=self.rotary(index), reach=reach),
            mlp_norm=self.norm(f"{name}.mlp_norm"),
            mlp=Mlp(
                Matrix.of({f"{name}.mlp.Wi": 2 * inner}, hidden, bias),
                config.activation("hidden_activation"),
                Matrix.of({f"{name}.mlp.Wo": hidden}, inner, bias),
            ),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return self.layer_norm(name, self.config.number("norm_eps"), bias=bool(self.config.get("norm_bias")))

    def slides(self, index: int) -> bool:
        return index % self.config.size("global_attn_every_n_layers") != 0

    def rotary(self, index: int) -> Rotary:
        config = self.config
        theta = config.number("rope_theta", config["global_rope_theta"])
        if self.is_local(index):
            theta = config.number("rope_local_base_freq", config["local_rope_theta"] or theta)
        return rotary.rotary_of(config.new_child({"rope_theta": theta}), self.head_dim, self.max_model_len)

    def pooling_mode(self) -> PoolingMode:
        mode = checks.one_of("classifier_pooling in config.json", self.config["classifier_pooling"], ("cls", "mean"))
        return "mean" if mode == "mean" else "cls"

    def classifier(self, labels: int) -> Head:
        config, hidden = self.config, self.hidden_size
        activation, bias = config.activation("classifier_activation"), bool(config.get("classifier_bias"))
        dense = Dense.of("head.dense", hidden, hidden, activation, bias=bias)
        return dense, self.norm("head.norm"), Dense.of("classifier", labels, hidden)
