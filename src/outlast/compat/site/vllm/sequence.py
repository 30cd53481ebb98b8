from outlast import Logprob
from outlast.frontend.outputs.types import RequestMetrics

__all__ = ["Logprob", "RequestMetrics"]
