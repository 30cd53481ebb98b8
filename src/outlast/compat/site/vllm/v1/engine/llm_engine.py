from outlast import LLMEngine

__all__ = ["LLMEngine"]
