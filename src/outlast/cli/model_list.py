"""Reads which models a command line and its config file name."""

import argparse
import copy
import dataclasses

from outlast.api.args import DEFAULT_MODEL, EngineArgs
from outlast.cli.parsing import FlexibleArgumentParser
from outlast.server.options import ModelOptions

_OWN_OPTIONS = {field.name for kind in (EngineArgs, ModelOptions) for field in dataclasses.fields(kind)}
_OWN_OPTIONS -= {"state_dir", "disk_cache_bytes"}
# These belong to one model, and would clash or give the others wrong answers.
_NEVER_SHARED = ("served_model_name", "lora_modules", "tokenizer", "chat_template")


def named_models(
    parser: argparse.ArgumentParser, words: list[str], parsed: argparse.Namespace, positional: list[str]
) -> list[str]:
    """Returns the models that are named as MODEL, or else with --model."""
    names = list(filter(None, positional))
    if names and names != [parsed.model] and any(word.partition("=")[0] == "--model" for word in words):
        parser.error(f"both {names[0]!r} and --model {parsed.model!r} name the model.")
    names = names or list(filter(None, [parsed.model]))
    for name in ("api_key", "served_model_name"):
        values = getattr(parsed, name, None)
        if not (names or getattr(parsed, "models", None)) and isinstance(values, list) and len(values) > 1:
            parser.error(f"--{name.replace('_', '-')} took several values and no model is named. Put MODEL first.")
    return names


def listed_models(
    parser: FlexibleArgumentParser, words: list[str], parsed: argparse.Namespace
) -> list[argparse.Namespace]:
    """Returns each model's options: its own entry in the config file's `models`, on top of the shared ones."""
    names, entries = named_models(parser, words, parsed, parsed.names), parsed.models
    if entries is None:
        entries = names or [DEFAULT_MODEL]
    elif names:
        parser.error(f"both {names[0]!r} and `models` in --config name the models.")
    elif not (entries and isinstance(entries, list)):
        parser.error("`models` in --config must be a list of names, or of options that each have a `model`.")
    for name in _NEVER_SHARED:
        if len(entries) > 1 and getattr(parsed, name):
            parser.error(f"--{name.replace('_', '-')} is for one model. Put it in its entry in `models` of --config.")
    return [_own_options(parser, parsed, entry) for entry in entries]


def _own_options(parser: FlexibleArgumentParser, shared: argparse.Namespace, entry: object) -> argparse.Namespace:
    entry = {"model": entry} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and entry.get("model")):
        parser.error(f"each of `models` in --config must be a name, or options with a `model`, got {entry!r}.")
    own: argparse.Namespace = parser.parse_settings(entry, copy.copy(shared))
    for name in vars(shared).keys() - _OWN_OPTIONS - {"names"}:
        if getattr(own, name) != getattr(shared, name):
            parser.error(f"{name.replace('_', '-')} is for the whole server. Move it out of `models` in --config.")
    return own
