from outlast import Logprob
from outlast.outputs.types import RequestMetrics

__all__ = ["Logprob", "RequestMetrics"]
