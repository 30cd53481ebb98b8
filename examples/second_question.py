"""Asks a quantized model two questions. The idle time between them exceeds the stall timeout, which is harmless."""

import time

from outlast import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="int4", stall_timeout=3) as llm:
    for country in ("France", "Italy"):
        [result] = llm.generate(f"The capital of {country} is", SamplingParams(temperature=0), use_tqdm=False)
        print(result.outputs[0].text)
        time.sleep(4)
