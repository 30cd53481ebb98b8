from builtins import dict as LLMGuidedOptions
from types import SimpleNamespace as GuidedDecodingRequest

__all__ = ["GuidedDecodingRequest", "LLMGuidedOptions"]
