from builtins import dict as LLMGuidedOptions
from types import SimpleNamespace as GuidedDecodingRequest
