"""Chooses among GGUF files by their names, such as Q4_K_M/Model-7B-Q4_K_M-00001-of-00003.gguf."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from outlast.common.errors import InvalidInputError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_EXPANDED_TAG = re.compile(r"(UD-)?(IQ[123]|TQ)")
_DRAFT_MODEL = re.compile(r"(mtp|eagle3|dflash|draft)-", re.IGNORECASE)
# The usual balance of size and quality comes first, and then the nearest to it.
_MODEL_TAGS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "BF16", "F16", "FP16", "F32"),
)
_PROJECTOR_TAGS = ("F16", "BF16", "F32", "Q8_0")


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    return has_suffix(name) and "mmproj" in PurePosixPath(name).name.lower()


def parts_of(name: str) -> list[str]:
    """Returns all the files of a split model, given any of them."""
    if not (match := _PART.search(name)) or not 0 < int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start(1)]}{at:05}{name[match.end(1) :]}" for at in range(1, int(match[2]) + 1)]


def tag_of(name: str) -> str:
    """Returns the quantization that the file or its folder is named after, in upper case, or nothing."""
    return str(next(reversed(_TAG.findall(name)), "")).upper()


def is_expanded(name: str) -> bool:
    """Whether the file's main type takes more memory than disk."""
    return bool(_EXPANDED_TAG.match(tag_of(name)))


def address_of(repository: str, model: str, models: Iterable[str]) -> str:
    """Returns the name that picks one of a repository's `models`: by its tag if that is enough."""
    tag = tag_of(model)
    return f"{repository}:{tag}" if tag and list(map(tag_of, models)).count(tag) == 1 else f"{repository}/{model}"


def stem_of(name: str) -> str:
    """Returns what the files of one model have in common: the name without tag, part, punctuation and filler words."""
    words = re.split(r"[\W_]+", _TAG.sub("", _PART.sub("", PurePosixPath(name).name)).lower())
    return "".join(word for word in words if word not in ("gguf", "ggml", "mmproj", "model"))


def models_among(names: Iterable[str]) -> list[str]:
    """Returns the first file of each language model."""

    def is_model(name: str) -> bool:
        file = PurePosixPath(name).name
        is_other = is_projector(name) or _DRAFT_MODEL.match(file) or ("imatrix" in file.lower() and not tag_of(name))
        return has_suffix(name) and not (is_other or file.startswith("."))

    return sorted({parts_of(name)[0] for name in names if is_model(name)})


def choose_model(place: str, models: list[str], tag: str | None) -> str:
    """Returns the model with the tag, or without one the model in the most usual quantization."""
    if tag:
        wanted = tag.upper()
        found = [name for name in models if wanted in (tag_of(name), PurePosixPath(name).name.upper())]
        if not (found := found or [name for name in models if tag_of(name) == f"UD-{wanted}"]):
            tags = sorted({tag_of(name) or PurePosixPath(name).name for name in models})
            raise InvalidInputError(f"{place} has no GGUF file with the tag {tag}: pick one of {_some(tags)}.", "model")
        models = found
    if len(set(map(stem_of, models))) > 1:
        raise InvalidInputError(f"{place} has several models ({_some(models)}): name one as {place}/FILE.", "model")
    return min(models, key=lambda name: (_rank(name, _MODEL_TAGS), len(name)))


def by_precision(projectors: Iterable[str]) -> list[str]:
    return sorted(projectors, key=lambda name: (_rank(name, _PROJECTOR_TAGS), name))


def _rank(name: str, tags: tuple[str, ...]) -> int:
    tag = tag_of(name).removeprefix("UD-")
    return tags.index(tag) if tag in tags else len(tags)


def _some(names: list[str]) -> str:
    return ", ".join(names[:40]) + ", ..." * (len(names) > 40)
