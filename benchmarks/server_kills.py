"""Kills a whole server at random moments, and compares its background responses and batches with a calm server's.

The model is tiny and random, so that a restart is quick. Some kills arrive while the server is starting.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.launch import free_port, serve_command
from tests.support.agents import WEATHER, save_agent_model
from tests.support.stored import lines_of

STREAMS, ROWS = 4, 24
ENDLESS = {"ignore_eos": True}
WORDS = {"type": "array", "items": {"enum": ["dry", "wet", "Zürich"]}, "minItems": 30, "maxItems": 30}
SETTINGS = [
    ENDLESS | {"temperature": 0},
    ENDLESS | {"temperature": 1.0, "top_p": 0.95, "chat_template_kwargs": {"opens_thinking": True}},
    ENDLESS | {"temperature": 0.7, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "stop": ["of the old"]},
    {"temperature": 1.0, "text": {"format": {"type": "json_schema", "name": "words", "schema": WORDS}}},
    {"temperature": 1.0, "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}]}
    | {"tool_choice": "required", "logit_bias": {"1": -5}},
]
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def outcome(response: dict) -> tuple:
    """All that must not depend on kills. Ids differ from one response to the next."""
    items = [{name: each for name, each in item.items() if not name.endswith("id")} for item in response["output"]]
    return response["status"], response["usage"] and response["usage"]["output_tokens"], items


def is_consistent(events: list[dict]) -> bool:
    """Whether the events are numbered without a gap, and add up to the final response, ids included."""
    told = {
        each["output_index"]: [each["item"]["id"], each["item"].get("call_id"), ""]
        for each in events
        if each["type"].endswith("item.added")
    }
    for each in events:
        if "delta" in each:
            told[each["output_index"]][2] += each["delta"]
    final = [
        [item["id"], item.get("call_id"), item["arguments"] if "arguments" in item else item["content"][0]["text"]]
        for item in events[-1]["response"]["output"]
    ]
    return [each["sequence_number"] for each in events] == list(range(len(events))) and list(told.values()) == final


class ServerKills:
    def __init__(self, client: httpx.AsyncClient, command: list[str], seed: int) -> None:
        self.client, self.command, self.rng = client, command, random.Random(seed)
        self.jobs = [
            {"input": f"Request {at}.", "seed": at, "max_output_tokens": self.rng.randint(200, 600)}
            | SETTINGS[at % len(SETTINGS)]
            for at in range(3 * len(SETTINGS))
        ]
        self.rows = [{"prompt": f"Row {at}.", "seed": at, "max_tokens": 20 + at} | ENDLESS for at in range(ROWS)]
        self.counts: Counter[str] = Counter()
        self.is_up, self.storming = asyncio.Event(), True

    @contextlib.contextmanager
    def server(self) -> Iterator[subprocess.Popen]:
        with subprocess.Popen(self.command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                yield process
            finally:
                self.is_up.clear()
                os.killpg(process.pid, signal.SIGKILL)

    async def until_up(self, process: subprocess.Popen) -> None:
        while not self.is_up.is_set():
            if process.poll() is not None:
                raise RuntimeError(f"The server exited with status {process.returncode}.")
            await asyncio.sleep(0.05)
            with contextlib.suppress(httpx.TransportError):
                await self.client.get("/live")
                self.is_up.set()

    async def call(self, method: str, path: str, **more: object) -> httpx.Response:
        while True:
            await self.is_up.wait()
            with contextlib.suppress(httpx.TransportError):
                return (await self.client.request(method, path, **more)).raise_for_status()

    async def events_of(self, job: dict) -> list[dict] | None:
        """Streams a background response to its end, from as many servers as it takes. None if it was lost."""
        events: list[dict] = []
        while not (events and events[-1]["type"] in _ENDINGS):
            await self.is_up.wait()
            if before := len(events):
                path = f"/v1/responses/{events[0]['response']['id']}?stream=true&starting_after={before - 1}"
                request = self.client.stream("GET", path)
            else:
                request = self.client.stream("POST", "/v1/responses", json=job | {"background": True, "stream": True})
            with contextlib.suppress(httpx.TransportError):
                async with request as reply:
                    unread = b""
                    async for data in reply.aiter_bytes():
                        *frames, unread = (unread + data).split(b"\n\n")
                        events += (json.loads(frame.partition(b"data: ")[2]) for frame in frames if b"data: " in frame)
                    if not (events and events[-1]["type"] in _ENDINGS):
                        return None
            self.counts["streams resumed"] += 0 < before < len(events)
        return events

    async def stream(self, expected: list[tuple]) -> None:
        while self.storming:
            at = self.rng.randrange(len(self.jobs))
            if events := await self.events_of(self.jobs[at]):
                response = events[-1]["response"]
                stored = (await self.call("GET", f"/v1/responses/{response['id']}")).json()
                is_equal = is_consistent(events) and outcome(response) == expected[at] and stored == response
            self.counts["responses " + ("lost" if not events else "equal" if is_equal else "changed")] += 1

    async def batches(self, expected: list[tuple]) -> None:
        upload = {"files": {"file": lines_of("/v1/completions", self.rows)}, "data": {"purpose": "batch"}}
        file = (await self.call("POST", "/v1/files", **upload)).json()
        while self.storming:
            body = {"input_file_id": file["id"], "endpoint": "/v1/completions"}
            batch = (await self.call("POST", "/v1/batches", json=body)).json()
            while batch["status"] == "in_progress":
                await asyncio.sleep(0.1)
                batch = (await self.call("GET", f"/v1/batches/{batch['id']}")).json()
            lines = (await self.call("GET", f"/v1/files/{batch['output_file_id']}/content")).content.splitlines()
            rows = [(row["custom_id"], row["response"]["body"]["choices"]) for row in map(json.loads, lines)]
            is_equal = rows == expected and batch["request_counts"] == {"total": ROWS, "completed": ROWS, "failed": 0}
            self.counts["batches " + ("equal" if is_equal else "changed")] += 1

    async def run(self, kills: int) -> bool:
        async with asyncio.TaskGroup() as clients:
            with self.server() as process:
                await self.until_up(process)
                calm = [outcome((await self.call("POST", "/v1/responses", json=job)).json()) for job in self.jobs]
                answers = [(await self.call("POST", "/v1/completions", json=row)).json() for row in self.rows]
                rows = [(f"row {at}", answer["choices"]) for at, answer in enumerate(answers)]
                load = [clients.create_task(each) for each in (self.batches(rows), *map(self.stream, [calm] * STREAMS))]
                await asyncio.sleep(0.2)
            for kill in range(2, kills + 1):
                with self.server() as process, contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.rng.uniform(0, 2) if self.rng.random() < 0.15 else None):
                        await self.until_up(process)
                        await asyncio.sleep(self.rng.uniform(0, 0.5))
                if kill % 25 == 0:
                    print(f"{kill:4} server kills: {dict(self.counts)}", flush=True)
            self.storming = False
            with self.server() as process:
                await self.until_up(process)
                async with asyncio.timeout(300):
                    await asyncio.wait(load)
        print(f"servers killed: {kills}")
        failures = ("responses lost", "responses changed", "batches changed")
        for name in sorted({*failures, *self.counts}):
            print(f"{name}: {self.counts[name]}")
        return not any(self.counts[name] for name in failures)


async def run(kills: int, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        model, port = save_agent_model(Path(folder, "model")), free_port()
        command = serve_command(port, model, f"--state-dir={folder}/state", "--num-threads=1")
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
            return await ServerKills(client, command, seed).run(kills)
