"""Kills the worker in the middle of an answer. The answer continues from its last token."""

import os
import signal

from outlast import LLM, RequestOutputKind, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0, max_tokens=20, output_kind=RequestOutputKind.DELTA)
    for count, output in enumerate(llm.stream("Monday, Tuesday, Wednesday,", params)):
        print(output.outputs[0].text, end="", flush=True)
        if count == 2 and (worker := llm.stats().worker_pid):
            os.kill(worker, signal.SIGKILL)
            print(" [kill -9]", end="")
    print(f"\nWorkers replaced: {sum(llm.stats().restarts.values())}")
