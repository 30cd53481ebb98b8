"""Outlast under vLLM's module paths. Nothing in this package has behaviour of its own."""

from outlast import __all__, __getattr__
from outlast.compat.stand_ins import PoolingParams

__version__ = "0.11.0"
