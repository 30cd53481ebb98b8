"""How each byte-level BPE tokenizer splits a text. A GGUF file has only a name for that, in tokenizer.ggml.pre."""

from typing import NamedTuple

from outlast.frontend.tokenization.gguf_vocabulary import GgufVocabulary


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each one splits the pieces that the one before it left
    is_nfc: bool = False
    ignores_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # for files that do not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_BY_NAMES = {
    "gpt-2 phi-2 granite-docling roberta-bpe": Splitting((_GPT2,)),
    "mpt olmo modern-bert": Splitting((_GPT2,), is_nfc=True),
    "smollm starcoder refact": Splitting((_DIGIT, _GPT2)),
    "command-r": Splitting((_DIGIT, _GPT2), is_nfc=True),
    "llama-bpe llama3 llama-v3 lfm2": Splitting(_by_letters(_THREE_DIGITS), ignores_merges=True, adds_bos=True),
    "smaug-bpe glm4": Splitting(_by_letters(_THREE_DIGITS), ignores_merges=True),
    "dbrx": Splitting(_by_letters(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen": Splitting(_by_letters(_DIGIT), is_nfc=True),
    "qwen35": Splitting(_by_letters(_DIGIT, r"\p{L}\p{M}"), is_nfc=True),
    "gpt-4o llama4": Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"), ignores_merges=True),
    "tekken pixtral": Splitting(_by_case(_DIGIT), ignores_merges=True, adds_bos=True),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
}
_SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
# Older files and some of Ollama's have no name. These architectures have only ever had one tokenizer.
_BY_ARCHITECTURE = {
    "gpt2": "gpt-2",
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen2vl", "qwen25vl"), "qwen2"),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
}


def splitting_of(vocabulary: GgufVocabulary) -> Splitting:
    if (name := vocabulary.get("pre", str, "default")) == "default":
        is_llama_3 = vocabulary.tokens[128000:128001] == ["<|begin_of_text|>"]
        if not (name := "llama-bpe" if is_llama_3 else _BY_ARCHITECTURE.get(vocabulary.architecture)):
            raise vocabulary.error("does not name its pre-tokenizer in tokenizer.ggml.pre")
    if name not in _SPLITTINGS:
        raise vocabulary.error(f"has the pre-tokenizer {name[:40]!r}, which Outlast does not know")
    return _SPLITTINGS[name]
