"""With no flag, each model's published template leads to its own format of reasoning and of calls."""

import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.thinking import GEMMA, MISTRAL, THINK, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support.calls import SCHEMAS, read, template, tools_of, written
from tests.support.checkpoints import byte_level_tokenizer

pytestmark = pytest.mark.slow

CALLS = [("ship", {"to": "Ada", "count": 2})]
HERMES = '<tool_call>\n{"name": "ship", "arguments": {"to": "Ada", "count": 2}}\n</tool_call>'
# The tags of its reasoning, and a call if the template writes none.
MODELS = {
    "mistralai-Ministral-3-14B-Reasoning-2512": (MISTRAL, None),
    "Mistral-Small-3.2-24B-Instruct-2506": (None, None),
    "HuggingFaceTB/SmolLM3-3B": (THINK, HERMES),
    "HuggingFaceTB-SmolLM3-3B": (THINK, HERMES),
    "google-gemma-4-31B-it": (GEMMA, None),
    "Qwen-Qwen2.5-7B-Instruct": (None, None),
    "Qwen-Qwen3-0.6B": (THINK, None),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (THINK, None),
    "vllm deepseekr1": (THINK, None),
    "vllm deepseekv3": (None, None),
    "deepseek-ai-DeepSeek-V3.1": (THINK, None),
    "vllm deepseekv31": (THINK, None),
    "deepseek-ai-DeepSeek-V3.2": (THINK, None),
    "GLM-4.7-Flash": (THINK, None),
    "LFM2-8B-A1B": (None, '<|tool_call_start|>[ship(to="Ada", count=2)]<|tool_call_end|>'),
    "LFM2.5-8B-A1B": (THINK, None),
    "NVIDIA-Nemotron-Nano-v2": (THINK, None),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (THINK, None),
    "ibm-granite-granite-3.3-2B-Instruct": (
        THINK,
        '<|tool_call|>[{"name": "ship", "arguments": {"to": "Ada", "count": 2}}]',
    ),
    "ibm-granite-granite-4.0": (None, None),
    "ibm-granite-granite-4.1": (None, None),
}


def source_of(name):
    return Path(hf_hub_download(name, "chat_template.jinja")).read_text() if "/" in name else template(name)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """By the tags that are tokens. A template alone tells that a model uses <think>."""
    folders = {tags: tmp_path_factory.mktemp("tokenizer") for tags in (None, MISTRAL, GEMMA)}
    for tags, folder in folders.items():
        byte_level_tokenizer(tags.markers if tags else ()).save_pretrained(folder)
    return {tags: Tokenizer(folder) for tags, folder in folders.items()}


def asked(tokenizer, name, tools=None, **variables):
    chat = Chat(
        request_id="",
        messages=[{"role": "user", "content": "Go."}],
        template=source_of(name),
        template_kwargs=variables,
        tools=tools,
        tool_use=tools and ToolUse.of(tools, "auto", None),
        parses_reply=True,
    )
    return chat.render(tokenizer)


@pytest.mark.parametrize("name", MODELS)
def test_a_thought_and_a_call_read_back(tokenizers, name):
    tags, call = MODELS[name]
    chat = asked(tokenizers.get(tags, tokenizers[None]), name, tools_of(SCHEMAS), enable_thinking=True)
    assert (chat.thinking is not Thinking.OFF) == bool(tags)
    opening = "" if not tags or chat.thinking is Thinking.BEGUN else tags.open + tags.label
    thought = f"{opening}Hm.{tags.close}" if tags else ""
    assert read(chat.reply, thought + (call or written(name, CALLS))) == [("reasoning", "Hm.")] * bool(tags) + CALLS


@pytest.mark.parametrize("name", ["vllm deepseekv31", "ibm-granite-granite-3.3-2B-Instruct"])
def test_enable_thinking_reaches_a_template_that_calls_it_thinking(tokenizers, name):
    def prompt(**variables):
        return re.sub(r"Today's Date: [^.]*", "", asked(tokenizers[None], name, **variables).text)

    assert prompt(enable_thinking=True) == prompt(thinking=True) != prompt()
    assert prompt(enable_thinking=True, thinking=False) == prompt(enable_thinking=False) == prompt()
