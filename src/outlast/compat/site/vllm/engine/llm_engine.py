from outlast import LLMEngine
