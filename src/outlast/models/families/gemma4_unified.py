"""Gemma 4 Unified, which has no vision encoder: each square of pixels is projected straight into a token."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.models.decoder import Tower
from outlast.models.families.gemma4 import Gemma4Text
from outlast.models.families.gemma4_vision import Gemma4

_EPS = 1e-5  # of the layer norms, which the config does not state


@dataclass(frozen=True, kw_only=True)
class _Embedder:
    pool: int
    pixel_norm: Norm
    patch_embedding: Matrix
    patch_norm: Norm
    position_embedding: Matrix  # a row has the embedding of that column, and then that of that row
    position_norm: Norm
    final_norm: Norm
    projection: Matrix

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """`pixels` is [patch's row, patch's column, channels, height, width]."""
        rows, columns, width = len(pixels) // self.pool, pixels.shape[1] // self.pool, self.projection.inputs
        squares = pixels.reshape(rows, self.pool, columns, self.pool, *pixels.shape[2:]).transpose(0, 2, 1, 5, 3, 6, 4)
        x = ops.add_norm(ops.array(squares.reshape(rows * columns, -1)), None, self.pixel_norm)
        x = ops.add_norm(ops.linear(x, self.patch_embedding), None, self.patch_norm)
        yield rows * columns * self.patch_embedding.size
        row, column = np.indices((rows, columns), np.int32).reshape(2, -1)
        for places, half in ((column, range(width)), (row, range(width, 2 * width))):
            ops.add(x, ops.columns(ops.embed(self.position_embedding, places), (half,)))
        x = ops.add_norm(ops.add_norm(x, None, self.position_norm), None, self.final_norm)
        return ops.linear(x, self.projection)


class Gemma4UnifiedText(Gemma4Text):
    defaults = {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }


class Gemma4Unified(Gemma4):
    text_family = Gemma4UnifiedText
    vision_defaults = {
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "rms_norm_eps": 1e-6,
    }
    tower_part = "patch_dense."

    def tower(self) -> Tower:
        config, name = self.vision_config, self.prefix_before("patch_dense.")
        width, pool = config.size("mm_embed_dim"), config.size("pooling_kernel_size")
        values, places = 3 * (pool * config.size("patch_size")) ** 2, config.size("mm_posemb_size")
        outer = f"{self.prefix_before('embed_vision.')}embed_vision."
        inner = "multimodal_embedder." if name == outer else ""  # transformers' own name, and the published one
        return _Embedder(
            pool=pool,
            pixel_norm=Norm.layer(f"{name}patch_ln1", values, _EPS),
            patch_embedding=Matrix.of({f"{name}patch_dense": width}, values, bias=True),
            patch_norm=Norm.layer(f"{name}patch_ln2", width, _EPS),
            position_embedding=Matrix(((f"{name}pos_embedding", places),), 2 * width, input_shape=(2, width)),
            position_norm=Norm.layer(f"{name}pos_norm", width, _EPS),
            final_norm=Norm.unweighted(width, config.number("rms_norm_eps")),
            projection=Matrix.of({f"{outer}{inner}embedding_projection": self.text.hidden_size}, width),
        )
