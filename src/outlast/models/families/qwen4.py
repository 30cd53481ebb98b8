"""Qwen4: Qwen3.5 with hyper-connections in place of its norms, sparse attention, and n-gram embeddings in its MoE."""

import itertools
import re
from dataclasses import replace

from outlast.backends.batch import MAX_HEAD_DIM, IndexSpec
from outlast.backends.protocol import NgramHash
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.common.sizes import ceil_div, round_up
from outlast.models.decoder import Decoder
from outlast.models.families.qwen import QwenExperts
from outlast.models.families.qwen3_5 import Qwen35Text
from outlast.models.families.qwen3_vl import Qwen35
from outlast.models.layers.blocks import Attention, DeltaNet, Mlp, mlp_of
from outlast.models.layers.ngrams import USUAL_SEED, NgramBlock, odd_multipliers, primes_from
from outlast.models.layers.sparse import SparseAttention
from outlast.models.streams import HyperConnection, StreamDecoder, StreamLayer

_LAYER_TYPES = ("linear_attention", "indexed_attention", "full_attention", "qwen_sparse_attention")
_SEED_STEP = 10007  # from one n-gram block to the next


class Qwen4Text(Qwen35Text):
    defaults = {
        "partial_rotary_factor": 1,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }

    def describe(self) -> Decoder:
        for kind in self.config.get("layer_types") or ():
            checks.one_of("Each of layer_types in config.json", kind, _LAYER_TYPES)
        norm, gates = self.stream_reader(f"{self.prefix()}hyper_connection_mixer")
        return StreamDecoder(**vars(replace(super().describe(), final_norm=norm)), final_gates=gates)

    def predictor(self) -> None:
        """Its MTP layer works on the streams, and is not loaded."""

    def layer(self, name: str, index: int) -> StreamLayer:
        attention_norm, attention_connection = self.connection(f"{name}.attn_hyper_connection")
        mlp_norm, mlp_connection = self.connection(f"{name}.mlp_hyper_connection")
        fields = vars(replace(super().layer(name, index), attention_norm=attention_norm, mlp_norm=mlp_norm))
        return StreamLayer(**fields, attention_connection=attention_connection, mlp_connection=mlp_connection)

    @property
    def streams(self) -> int:
        return checks.integer("hc_count in config.json", self.config.size("hc_count"), 2, 64)

    def stream_norm(self, name: str) -> Norm:
        return replace(self.norm(name, self.streams * self.hidden_size), groups=self.streams)

    def stream_reader(self, name: str) -> tuple[Norm, Mlp]:
        """All that follows the norm is divided by the number of streams, so the norm's weight does that once."""
        norm, width = self.stream_norm(f"{name}.hc_norm"), self.streams * self.hidden_size
        sizes = width, self.config.size("hc_lowrank"), width
        gates = mlp_of(name, "input_mix_weight_down input_mix_weight_up", sizes, "silu", bias=False)
        return replace(norm, weight=replace(norm.weight, times=1 / self.streams)), gates

    def connection(self, name: str) -> tuple[Norm, HyperConnection]:
        norm, read_gates = self.stream_reader(name)
        write_gates = Matrix.of({f"{name}.block_inject_weight": self.streams}, norm.weight.size)
        return norm, HyperConnection(read_gates, replace(write_gates, is_delicate=True))

    def attention(self, name: str, index: int) -> Attention:
        dense, size = super().attention(name, index), self.config.size
        assert dense.rotary
        checks.one_of("indexer_kv_heads in config.json", size("indexer_kv_heads"), (1,))
        rotated = 2 * len(dense.rotary.frequencies)
        dim = checks.integer("indexer_head_dim in config.json", size("indexer_head_dim"), rotated, MAX_HEAD_DIM)
        group = checks.one_of("indexer_compress_ratio in config.json", size("indexer_compress_ratio"), (2, 4, 8, 16))
        if (budget := size("indexer_budget")) % group:
            checks.refuse("indexer_budget in config.json", "a multiple of indexer_compress_ratio", budget)
        spec = IndexSpec(dim, group, top_k=ceil_div(min(budget, self.max_model_len), group))
        queries = size("indexer_n_heads") * dim
        is_split = self._stores(f"{name}.indexer.q_proj")  # by llama.cpp's converter
        parts = {"q_proj": queries, "k_proj": dim} if is_split else {"index_qk_proj": queries + dim}
        indexer = Matrix.of({f"{name}.indexer.{part}": outputs for part, outputs in parts.items()}, self.hidden_size)
        return SparseAttention(
            **vars(replace(dense, cache=replace(dense.cache, index=spec))),
            indexer=replace(indexer, is_delicate=True),
            indexer_norms=(
                self.norm(f"{name}.indexer.q_layernorm", dim),
                self.norm(f"{name}.indexer.k_layernorm", dim),
            ),
        )

    def delta_net(self, name: str) -> DeltaNet:
        given = self.config.get("output_gate_type") or "silu"
        gate = checks.one_of("output_gate_type in config.json", given, ("silu", "sigmoid"))
        return replace(super().delta_net(name), output_activation=gate)


class Qwen4MoeText(QwenExperts, Qwen4Text):
    defaults = {
        "norm_topk_prob": True,
        "indexer_n_heads": 4,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
        "seed": USUAL_SEED,
    }

    def describe(self) -> Decoder:
        model, stated = super().describe(), list[tuple[str, tuple[int, ...]]]()
        for block in model.ngram_blocks():
            (multipliers, sizes, _), name = block.hashing, block.table.parts[0][0].partition("ngram_embedding.")[0]
            stated += [
                (f"{name}layer_multipliers", multipliers),
                (f"{name}ngram_heads_vocab_sizes", sizes),
                (f"{name}ngram_heads_offsets", (0, *itertools.accumulate(sizes[:-1]))),
            ]
        unused = (*model.unused_tensors, *(re.escape(name) for name, _ in stated))
        return replace(model, constants=tuple(stated), unused_tensors=unused)

    def layer(self, name: str, index: int) -> StreamLayer:
        entry, layer = "ple_layer_ids in config.json", super().layer(name, index)
        given = checks.listed(entry, self.config.get("ple_layer_ids") or [])
        indexes = sorted({checks.integer(f"Each of {entry}", number, 1, self.layer_count()) - 1 for number in given})
        return (
            replace(layer, input_block=self.ngrams(f"{name}.ple", indexes.index(index))) if index in indexes else layer
        )

    def ngrams(self, name: str, place: int) -> NgramBlock:
        """`place` counts the n-gram blocks before this one."""
        hashing, width = self.hashing(place), self.streams * self.hidden_size
        if (dim := self.config.size("ple_embed_dim", self.hidden_size)) % len(hashing.sizes):
            checks.refuse("ple_embed_dim in config.json", f"a multiple of the {len(hashing.sizes)} n-gram heads", dim)
        taps = checks.integer("ple_conv_kernel_size in config.json", self.config.size("ple_conv_kernel_size"), 2, 64)
        return NgramBlock(
            hashing=hashing,
            table=self.table(f"{name}.ple_embedding.ngram_embedding", sum(hashing.sizes), dim // len(hashing.sizes)),
            key=Matrix.of({f"{name}.key_proj": width}, dim),
            value=Matrix.of({f"{name}.value_proj": self.hidden_size}, dim),
            query_norm=self.stream_norm(f"{name}.norm_query"),
            key_norm=self.stream_norm(f"{name}.norm_key"),
            convolution_norm=self.stream_norm(f"{name}.norm_conv"),
            convolution=replace(Vector.of(f"{name}.conv1d.weight", width * taps), shape=(width, 1, taps)),
            dilation=len(hashing.multipliers),
        )

    def hashing(self, place: int) -> NgramHash:
        def entry(name: str, least: int, most: int) -> int:
            return checks.integer(f"{name} in config.json", self.config.get(name), least, most)

        tokens = entry("ngram_size", 2, 16)
        heads = (tokens - 1) * entry("heads_per_ngram", 1, 64)
        vocab_size, eos = entry("vocab_size", 1, 2**24), self.config.get("eos_token_id")  # a state holds ids as floats
        eos = eos[0] if isinstance(eos, list) else eos
        return NgramHash(
            multipliers=odd_multipliers(entry("seed", 0, 2**64) + _SEED_STEP * place, tokens, vocab_size),
            sizes=primes_from(entry("ngram_vocab_size_base", 1, 2**30 // heads), (place + 1) * heads)[-heads:],
            boundary_id=checks.integer("eos_token_id in config.json", eos, 0, vocab_size - 1),
        )

    def table(self, name: str, used_rows: int, dim: int) -> Matrix:
        rows = round_up(used_rows, self.config.size("make_ngram_vocab_size_divisible_by"))
        if not self._stores(f"{name}.shard_0"):
            return Matrix.of({name: rows}, dim)
        step = ceil_div(rows, self.config.size("split_ngram_parts"))
        return Matrix.of({f"{name}.shard_{at // step}": min(step, rows - at) for at in range(0, rows, step)}, dim)


class Qwen4(Qwen35):
    text_family = Qwen4Text


class Qwen4Moe(Qwen35):
    text_family = Qwen4MoeText

    def describe(self) -> Decoder:
        return replace(super().describe(), image_token_id=self.placeholder_id)
