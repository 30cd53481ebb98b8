"""Model definitions over one shared decoder, and checkpoint loading. The exports are the API for writing a family."""

from outlast.backends.batch import CacheSpec, StateSpec
from outlast.backends.protocol import Experts, Ops, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.models.decoder import Decoder, Layer, Tower
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, DeltaNet, Mixture, Mlp
from outlast.models.layers.encoder import EncoderLayer, encode, patches_of
from outlast.models.vision import Pixels, VisionFamily

__all__ = [
    "Attention",
    "CacheSpec",
    "Decoder",
    "DeltaNet",
    "EncoderLayer",
    "Experts",
    "Family",
    "Layer",
    "Matrix",
    "Mixture",
    "Mlp",
    "Norm",
    "Ops",
    "Pixels",
    "Rotary",
    "StateSpec",
    "Tower",
    "TowerOps",
    "Vector",
    "VisionFamily",
    "encode",
    "patches_of",
]
