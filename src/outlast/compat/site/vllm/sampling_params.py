from outlast import BeamSearchParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from outlast import StructuredOutputsParams as GuidedDecodingParams

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
