"""Answers a question from a folder of text files, with an embedder, a reranker and a chat model on one port.

    outlast serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/ask_a_folder.py docs "How many tokens does a KV cache block hold?"

No request names a model, so each goes to the one that can do its job.
"""

import argparse
import itertools
import textwrap
from pathlib import Path
from typing import Any

import httpx
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000")
args = parser.parse_args()


def post(path: str, **body: Any) -> Any:
    reply = httpx.post(args.url + path, json=body, timeout=None)
    if reply.is_error:
        raise SystemExit(reply.json()["error"]["message"])
    return reply.json()


def embed(texts: list[str]) -> list[list[float]]:
    return [item["embedding"] for item in post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)["data"]]


passages = [
    (path, passage)
    for path in sorted(itertools.chain(args.folder.rglob("*.md"), args.folder.rglob("*.txt")))
    for paragraph in path.read_text(encoding="utf-8", errors="replace").split("\n\n")
    for passage in textwrap.wrap(paragraph, 600)
]
if not passages:
    raise SystemExit(f"{args.folder} has no .md or .txt file with any text.")
texts = [text for _, text in passages]
vectors = np.array([vector for at in range(0, len(texts), 256) for vector in embed(texts[at : at + 256])])

# The embedder is quick, and finds candidates. The reranker reads each one beside the question, and orders them better.
nearest = np.argsort(-vectors @ embed([args.question])[0])[:20]
ranked = post("/v1/rerank", query=args.question, documents=[texts[at] for at in nearest], truncate_prompt_tokens=-1)
best = [passages[nearest[result["index"]]] for result in ranked["results"][:3]]

context = "\n\n".join(text for _, text in best)
prompt = f"{context}\n\nAnswer from the text above, in one sentence: {args.question}"
answer = post("/v1/chat/completions", messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=100)
print(answer["choices"][0]["message"]["content"])
print("Sources:", ", ".join(dict.fromkeys(str(path) for path, _ in best)))
