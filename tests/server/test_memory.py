import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.launch import launch
from tests.support import PROSE, wait_until
from tests.support.checkpoints import save_model


@pytest.mark.slow
@pytest.mark.linux
def test_large_bodies_leave_the_server_no_larger(tmp_path):
    text = (PROSE * 5000)[:15_000_000]
    cases = [
        ("v1/completions", {"prompt": text}, 400),
        ("v1/chat/completions", {"messages": [{"role": "user", "content": text}]}, 400),
        ("tokenize", {"prompt": text[:400_000]}, 200),
    ]
    model = save_model(tmp_path, num_hidden_layers=1, max_position_embeddings=131_072)
    with launch(model) as server, ThreadPoolExecutor(6) as threads:
        limit = server.process.memory_info().rss + (70 << 20)
        for path, body, status in cases:
            options = {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}, "timeout": 120}
            sent = [threads.submit(httpx.post, f"{server.url}/{path}", **options) for _ in range(6)]
            assert [each.result().status_code for each in sent] == [status] * 6
            wait_until(lambda: server.process.memory_info().rss < limit, 10)
