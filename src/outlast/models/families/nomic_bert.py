"""nomic-bert: BERT with RoPE, a gated MLP and no biases in its matrices."""

from outlast.backends.protocol import Activation
from outlast.common import checks
from outlast.models.families.bert import Bert, Names
from outlast.models.layers.blocks import EncoderAttention, Mlp, mlp_of

_ONLY_VALUES = {"causal": False, "rotary_emb_fraction": 1, "scale_attn_weights": True, "parallel_block": False}


class NomicBert(Bert):
    defaults = {
        "vocab_size": 30528,
        "activation_function": "swiglu",
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": 1000,
        "rotary_emb_base": None,
        "layer_norm_epsilon": None,
        "rotary_scaling_factor": None,  # it applies only past the trained length
    }
    names = Names("emb_ln", "encoder.layers", "attn.Wqkv attn.out_proj", "norm1", "mlp.fc12 mlp.fc11 mlp.fc2", "norm2")
    aliases = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_inner": "intermediate_size",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
        "max_trained_positions": "max_position_embeddings",
    }

    def position_embedding(self) -> None:
        return None

    def attention(self, name: str, index: int) -> EncoderAttention:
        for key, value in _ONLY_VALUES.items():
            checks.one_of(f"{key} in config.json", self.config.get(key, value), (value,))
        return self.encoder_attention(name, self.names.attention, bias=False, rotary=self.rotary(index))

    def activation(self) -> Activation:
        checks.one_of("activation_function in config.json", self.config["activation_function"], ("swiglu",))
        return super().activation()

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        sizes = self.hidden_size, self.config.size("intermediate_size"), self.hidden_size
        return mlp_of(name, self.names.mlp, sizes, self.activation(), bias=False)
