"""A script that compiles one grammar under CPU and memory limits, so that a pathological one harms no other request.

It reads Lark or GBNF on standard input and writes {"lark": ...} or {"error": ...}, or dies at a limit.
"""

import json
import resource
import signal
import sys
import threading

CPU_SECONDS = 0.4
MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than a worker's threads have


def _main() -> None:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    def check(source: str) -> None:
        try:
            lark = any_to_lark(source)
            error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
        except Exception as cause:
            lark, error = "", f"it is neither Lark with a start rule nor GBNF: {cause}"
        print(json.dumps({"error": error} if error else {"lark": lark}), flush=True)

    thread = threading.Thread(target=check, args=[sys.stdin.buffer.read().decode()])
    threading.stack_size(_STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
