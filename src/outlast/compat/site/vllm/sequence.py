from outlast import Logprob
from outlast.frontend.outputs.types import RequestMetrics
