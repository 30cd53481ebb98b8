"""Published tokenizers, from llama.cpp's vocabulary files."""

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from tests.support.published import llama_cpp_source

HTML_TAGS = ("<table>", "</table>", "<tr>", "</tr>", "<td>", "</td>", "<b>", "</b>")


def ggml_tokenizer(name):
    """With what the model's own tokenizer.json has and the file leaves out."""
    reader = pytest.importorskip("transformers.integrations.gguf.gguf_tokenizer_mapping")
    architecture, fields, _ = reader.get_gguf_tokenizer(str(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"))
    backend, _ = reader.convert_gguf_tokenizer(architecture, fields)
    ends = {f"{end}_token": fields["tokens"][fields[f"{end}_token_id"]] for end in ("bos", "eos")}
    if name == "phi-3":
        turns = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
        backend.add_special_tokens([AddedToken(token, rstrip=True, normalized=False) for token in turns])
    if name == "gemma-4":
        backend.add_tokens([AddedToken(token, normalized=False) for token in (*HTML_TAGS, "\n", "\n\n")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **ends)


def encode(chat, tokenizer):
    """All of a rendered chat's token ids."""
    return tokenizer.encode(chat.text, add_special_tokens=False, cuts=chat.cuts)
