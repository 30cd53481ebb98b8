"""Two questions to a quantized model, with a pause between them that is longer than the stall timeout."""

import time

from outlast import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="int4", stall_timeout=3) as llm:
    for country in ("France", "Italy"):
        [result] = llm.generate(f"The capital of {country} is", SamplingParams(temperature=0), use_tqdm=False)
        print(result.outputs[0].text)
        time.sleep(4)
