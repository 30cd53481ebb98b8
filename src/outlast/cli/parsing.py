"""An argument parser that accepts what vLLM's does: underscores, short forms and a config file."""

import argparse
import difflib
import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from outlast.api.options import json_or_text, nonblank

_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}


class FlexibleArgumentParser(argparse.ArgumentParser):
    config_lists: tuple[str, ...] = ()
    """The keys of a config file that are no flags. Their values are set on the result as they are."""

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = [self._respell(word) for word in _fold_dotted(sys.argv[1:] if args is None else args)]
        parsed = self._parse_all(words, namespace)
        if getattr(parsed, "config", None) is not None and "--config" in self._option_string_actions:
            settings = self._settings_in(Path(parsed.config))
            lists = argparse.Namespace(**{key: settings.pop(key) for key in self.config_lists if key in settings})
            parsed = self._parse_all(words, self.parse_settings(settings, lists))  # the command line wins
        return parsed

    def given(self, words: list[str], names: Iterable[str]) -> list[str]:
        """Those of `names` that the words or their config file set, even if to the default."""
        usual, unset = {name: self.get_default(name) for name in names}, object()
        self.set_defaults(**dict.fromkeys(usual, unset))
        parsed = self.parse_args(words)
        self.set_defaults(**usual)
        return sorted(name for name in usual if getattr(parsed, name) is not unset)

    def parse_settings(self, settings: Mapping[Any, object], namespace: argparse.Namespace) -> Any:
        """Parses flags' names and values, as a config file has them, on top of `namespace`."""
        words = []
        for name, value in settings.items():
            words += self._words_for(f"--{name}" if "." in str(name) else self._respell(f"--{name}"), value)
        words = [self._respell(word) if word.startswith("--") else word for word in _fold_dotted(words)]
        return self._parse_all(words, namespace)

    def _parse_all(self, words: list[str], namespace: Any) -> Any:
        parsed, unknown = self.parse_known_args(words, namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(name, self._option_string_actions, n=1)
            self.error(f"unknown argument {name}." + (f" Did you mean {close[0]}?" if close else ""))
        return parsed

    def _respell(self, word: str) -> str:
        name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        if name in self._option_string_actions:
            return word
        name = name.replace("_", "-") if name.startswith("--") else name
        return _ALIASES.get(name, name) + equals + value

    def _settings_in(self, path: Path) -> dict[Any, object]:
        try:
            settings = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            self.error(f"--config {path} cannot be read: {error}")
        if not isinstance(settings, dict):
            self.error(f"--config {path} must map flags' names to their values.")
        return settings

    def _words_for(self, flag: str, value: object) -> list[str]:
        action = self._option_string_actions.get(flag)
        if action and action.type is nonblank:  # `api-key:` with nothing after it must not read as unset
            value = ["" if each is None else each for each in value] if isinstance(value, list) else value
            value = "" if value in (None, []) else value
        if isinstance(value, bool) and "." not in flag:
            opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
            return [flag if value else opposite]
        if isinstance(value, list) and action and action.nargs == "+":
            return [flag, *map(_as_word, value)] if value else []
        return [] if value is None else [f"{flag}={_as_word(value)}"]


def _fold_dotted(words: Iterable[str]) -> list[str]:
    """Folds dotted flags into JSON: `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`, and `--flag.a+ x,y` appends."""
    plain: list[str] = []
    folded: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"--?[a-zA-Z][\w-]*(\.[\w-]+)+\+?", name):
            plain.append(word)
            continue
        flag, *keys = name.removesuffix("+").split(".")
        *parents, key = _ALIASES.get(flag, flag.replace("_", "-")), *keys
        target = functools.reduce(lambda table, parent: table.setdefault(parent, {}), parents, folded)
        value = value if equals else next(remaining, "")
        target[key] = [*target.get(key, ()), *value.split(",")] if name.endswith("+") else json_or_text(value)
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in folded.items()]


def _as_word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)
