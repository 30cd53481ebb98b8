from outlast import Logprob

__all__ = ["Logprob"]
