"""The metrics against those in vLLM's source, and the ones that need a crowded server."""

import re

import httpx
import pytest

from benchmarks.launch import launch
from tests.support import published, wait_until
from tests.support.adapters import save_adapter

pytestmark = pytest.mark.slow

# vLLM has the first three rows only with a flag or a variable that turns them on.
NOT_EXPORTED = """
    kv_block_idle_before_evict_seconds kv_block_lifetime_seconds kv_block_reuse_gap_seconds
    num_requests_kv_fetch_by_stage
    corrupted_requests watermark_requests
    mm_cache_hits mm_cache_queries
"""


@pytest.fixture
def crowded(tiny, reference, tmp_path, faults):
    save_adapter(tmp_path / "adapter", reference)
    flags = ["--lora-modules", f"a={tmp_path / 'adapter'}", "--max-num-seqs=2", "--kv-cache-memory-bytes=256K"]
    with launch(tiny, *flags) as server:
        yield server


def test_names_and_values(crowded, faults):
    def exported():
        return httpx.get(f"{crowded.url}/metrics").text

    source = (published.vllm_source() / "vllm/v1/metrics/loggers.py").read_text()
    missing = {
        name for name in re.findall(r'"vllm:(\w+)"', source) if not re.search(f"TYPE vllm:{name}(_total)? ", exported())
    }
    assert missing == set(NOT_EXPORTED.split())

    # Two answers that each fit the cache, and do not fit it together.
    tokens = int(re.search(r'kv_cache_size_tokens="(\d+)"', exported())[1])
    body = {"prompt": [[7], [8]], "max_tokens": tokens * 3 // 4, "ignore_eos": True, "temperature": 0}
    httpx.post(f"{crowded.url}/v1/completions", json=body, timeout=60).raise_for_status()
    totals = crowded.metrics()
    assert totals["vllm:request_num_preemptions_sum"] == totals["vllm:num_preemptions_total"] > 0
    assert 0 < totals["vllm:spec_decode_num_drafts_total"] <= totals["vllm:spec_decode_num_draft_tokens_total"]

    faults.add("dawdle", times=10**6)
    body |= {"model": "a", "prompt": [[7], [8], [9]], "stream": True}
    with httpx.stream("POST", f"{crowded.url}/v1/completions", json=body):
        wait_until(lambda: 'running_lora_adapters="a",waiting_lora_adapters="a"' in exported())
        wait_until(lambda: re.search(r'waiting_by_reason\{.*"capacity"\} 1', exported()))
    wait_until(lambda: 'running_lora_adapters="",waiting_lora_adapters=""' in exported())
