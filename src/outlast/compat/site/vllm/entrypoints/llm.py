from outlast import LLM

__all__ = ["LLM"]
