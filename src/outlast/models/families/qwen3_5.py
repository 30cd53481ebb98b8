"""Qwen3-Next and the text model of Qwen3.5: Gated DeltaNet layers between full attention layers, dense or MoE."""

import itertools
from dataclasses import replace

from outlast.backends.batch import StateSpec
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.models.decoder import Decoder, Layer, Predictor
from outlast.models.families.qwen import QwenExperts
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, DeltaNet

_STATE_ENTRIES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class Qwen35Text(Family):
    defaults = {
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
        "full_attention_interval": 4,
    }

    def describe(self) -> Decoder:
        checks.one_of("hidden_act in config.json", self.activation(), ("silu",))
        return replace(super().describe(), predictor=self.predictor(), unused_tensors=(r"^(model\.)?mtp\.",))

    def predictor(self) -> Predictor | None:
        if not (name := next((name for name in ("mtp", "model.mtp") if self._stores(f"{name}.fc")), None)):
            return None
        return Predictor(
            embedding_norm=self.norm(f"{name}.pre_fc_norm_embedding"),
            hidden_norm=self.norm(f"{name}.pre_fc_norm_hidden"),
            projection=Matrix.of({f"{name}.fc": self.hidden_size}, 2 * self.hidden_size),
            layer=super().layer(f"{name}.layers.0", self.layer_count() - 1),
            final_norm=self.norm(f"{name}.norm"),
        )

    def layer(self, name: str, index: int) -> Layer:
        layer, types = super().layer(name, index), self.config.get("layer_types")
        interval = self.config.size("full_attention_interval")
        has_state = types[index] == "linear_attention" if types else (index + 1) % interval
        return replace(layer, attention=self.delta_net(f"{name}.linear_attn")) if has_state else layer

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.rms(name, size or self.hidden_size, self.config.number("rms_norm_eps"), plus=1)

    def attention(self, name: str, index: int) -> Attention:
        """Gated attention. In q_proj's output, each head's query is followed by its gate."""
        dim, end, keys = self.head_dim, 2 * self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules = {f"{name}.q_proj": end, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        runs = tuple(range(start, start + dim) for start in range(0, end, dim))
        return replace(
            super().attention(name, index),
            qkv=Matrix.of(modules, self.hidden_size, bool(self.config.get("attention_bias"))),
            qkv_columns=(*runs[::2], range(end, end + 2 * keys)),
            gate_columns=runs[1::2],
            head_norms=self.head_norms(name),
        )

    def delta_net(self, name: str) -> DeltaNet:
        spec = StateSpec(*(self.config.size(f"linear_{entry}") for entry in _STATE_ENTRIES))
        if spec.value_heads % spec.key_heads:
            checks.refuse("linear_num_value_heads in config.json", "a multiple of the key heads", spec.value_heads)
        heads, values, hidden = spec.value_heads, spec.value_heads * spec.value_dim, self.hidden_size
        gates = Matrix.of({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden)
        convolution = Vector.of(f"{name}.conv1d.weight", spec.channels * spec.taps)
        return DeltaNet(
            qkv=Matrix.of({f"{name}.in_proj_qkv": spec.channels}, hidden),
            convolution=replace(convolution, shape=(spec.channels, 1, spec.taps)),
            gates=replace(gates, is_delicate=True),
            a_log=Vector.of(f"{name}.A_log", heads),
            dt_bias=Vector.of(f"{name}.dt_bias", heads),
            cache=spec,
            head_norm=Norm.rms(f"{name}.norm", spec.value_dim, self.config.number("rms_norm_eps")),
            output_gate=Matrix.of({f"{name}.in_proj_z": values}, hidden),
            output=Matrix.of({f"{name}.out_proj": hidden}, values),
        )


class Qwen35MoeText(QwenExperts, Qwen35Text):
    defaults = {"norm_topk_prob": True}


class Qwen3Next(Qwen35MoeText):
    """Its delta net's projections are fused, with all that belongs to one key head together."""

    defaults = {"mrope_section": None, "mrope_interleaved": False}

    def delta_net(self, name: str) -> DeltaNet:
        net = super().delta_net(name)
        spec, per_key = net.cache, net.cache.value_heads // net.cache.key_heads

        def by_part(*sizes: int) -> tuple[range, ...]:
            """The columns of the first part for every key head, then those of the second, and so on."""
            parts, starts = itertools.pairwise(itertools.accumulate(sizes, initial=0)), range(spec.key_heads)
            return tuple(range(at * sum(sizes) + low, at * sum(sizes) + high) for low, high in parts for at in starts)

        gates = self.router(f"{name}.in_proj_ba", 2 * spec.value_heads)
        net = replace(net, gates=gates, gate_columns=by_part(per_key, per_key))
        if self._stores(f"{name}.in_proj_qkv"):  # llama.cpp's converter takes the larger one apart
            return net
        runs = by_part(spec.key_dim, spec.key_dim, per_key * spec.value_dim, per_key * spec.value_dim)
        qkvz = Matrix.of({f"{name}.in_proj_qkvz": runs[-1].stop}, self.hidden_size)
        return replace(net, qkv=qkvz, qkv_columns=runs[: -spec.key_heads], output_gate=runs[-spec.key_heads :])
