from outlast import AsyncLLMEngine as AsyncLLM

__all__ = ["AsyncLLM"]
