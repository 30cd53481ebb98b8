from outlast import BeamSearchParams, RequestOutputKind, SamplingParams
from outlast.compat.stand_ins import StructuredOutputsParams
from outlast.compat.stand_ins import StructuredOutputsParams as GuidedDecodingParams

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
