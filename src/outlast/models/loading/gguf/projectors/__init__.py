"""The vision encoders that an mmproj file may hold, by llama.cpp's names for their projector types."""

from outlast.models.loading.gguf.projectors import clip, gemma, pixtral, qwen

PROJECTORS = clip.PROJECTORS | gemma.PROJECTORS | pixtral.PROJECTORS | qwen.PROJECTORS
