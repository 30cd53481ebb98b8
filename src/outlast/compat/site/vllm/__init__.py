"""Outlast under vLLM's module paths. Nothing in this package has behaviour of its own."""

from outlast import __all__, __getattr__

__version__ = "0.11.0"
