from outlast import AsyncLLMEngine as AsyncLLM
