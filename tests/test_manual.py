"""The manual's links lead somewhere, and its Python examples run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

from benchmarks.launch import launch
from tests.support import SMALL_REAL_MODEL, jobs
from tests.support.adapters import save_adapter
from tests.support.vision import disc

ROOT = Path(__file__).parents[1]
PAGES = {
    page: MarkdownIt("commonmark").enable("table").parse(page.read_text())
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def anchors(page):
    tokens = PAGES[page]
    titles = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def broken_links(page):
    for token in (child for block in PAGES[page] for child in block.children or ()):
        if (link := token.attrGet("href") or token.attrGet("src")) and "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.name}: {link}"


def python_examples(page):
    """A page's examples, which build on each other. Qwen3-Reranker's is a fragment, and a large download."""
    blocks = (token.content for token in PAGES[page] if token.type == "fence" and token.info == "python")
    return "\n".join(block for block in blocks if "Qwen3-Reranker" not in block)


def test_links():
    assert [link for page in PAGES for link in broken_links(page)] == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the examples name."""
    folder = tmp_path_factory.mktemp("manual")
    disc("red").save(folder / "photo.jpg")
    jobs.write_rows(folder / "data.jsonl", [{"prompt": "Name a river."}])
    body = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 8}
    jobs.write_rows(folder / "requests.jsonl", [{"custom_id": "1", "url": "/v1/chat/completions", "body": body}])
    save_adapter(folder / "path/to/adapter", AutoModelForCausalLM.from_pretrained(SMALL_REAL_MODEL))
    return folder


@pytest.fixture(scope="module")
def url():
    with launch(
        SMALL_REAL_MODEL, "--override-generation-config", '{"max_new_tokens": 100, "temperature": 0}'
    ) as server:
        yield server.url


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page)], ids=lambda page: page.name)
def test_python_examples(page, folder, url):
    program = re.sub(r"http://(127.0.0.1|localhost):8000", url, python_examples(page))
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    assert bool(printed.strip()) == ("print(" in program)
