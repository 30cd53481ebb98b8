from outlast import LLM
