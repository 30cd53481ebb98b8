"""The text models that a GGUF file may hold, by llama.cpp's names for their architectures."""

from outlast.models.loading.gguf.architectures import (
    bert,
    deepseek,
    gemma,
    gpt,
    granite,
    lfm2,
    llama,
    nemotron,
    qwen,
    qwen4,
)

ARCHITECTURES = {
    name: architecture
    for module in (bert, deepseek, gemma, gpt, granite, lfm2, llama, nemotron, qwen, qwen4)
    for name, architecture in module.ARCHITECTURES.items()
}
