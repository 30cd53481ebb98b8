"""Models, described over one shared decoder, and their checkpoints. These names are what a family is written with."""

from outlast.backends.batch import CacheSpec
from outlast.backends.protocol import Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.models.decoder import Attention, Decoder, Layer, Mlp, Tower
from outlast.models.encoder import EncoderLayer, encode, patches_of
from outlast.models.family import Family
from outlast.models.vision import Pixels, VisionFamily

__all__ = [
    "Attention",
    "CacheSpec",
    "Decoder",
    "EncoderLayer",
    "Family",
    "Layer",
    "Matrix",
    "Mlp",
    "Norm",
    "Pixels",
    "Rotary",
    "Tower",
    "TowerOps",
    "Vector",
    "VisionFamily",
    "encode",
    "patches_of",
]
