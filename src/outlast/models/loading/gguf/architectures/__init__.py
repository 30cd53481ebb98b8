"""The text models that a GGUF file may hold, by llama.cpp's names for their architectures."""

from outlast.models.loading.gguf.architectures import gemma, gpt, llama, qwen

ARCHITECTURES = gemma.ARCHITECTURES | gpt.ARCHITECTURES | llama.ARCHITECTURES | qwen.ARCHITECTURES
