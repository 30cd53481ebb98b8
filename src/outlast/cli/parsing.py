"""An argument parser with the habits of vLLM's: underscores, short forms and a config file."""

import argparse
import contextlib
import difflib
import functools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

_SHORT_FORMS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-O": "--compilation-config",
}


class FlexibleArgumentParser(argparse.ArgumentParser):
    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        flags = self._option_string_actions
        words = [self._respell(word) for word in _fold_dotted(sys.argv[1:] if args is None else args)]
        parsed, unknown = self.parse_known_args(words, namespace)
        if not unknown and getattr(parsed, "config", None) and "--config" in flags:
            from_file, unknown = self.parse_known_args(self._words_in(Path(parsed.config)))
            parsed, _ = self.parse_known_args(words, from_file)  # the command line wins
        if unknown:
            name = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(name, flags, n=1)
            self.error(f"unknown argument {name}." + (f" Did you mean {close[0]}?" if close else ""))
        return parsed

    def _respell(self, word: str) -> str:
        name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        if name in self._option_string_actions:
            return word
        name = name.replace("_", "-") if name.startswith("--") else _SHORT_FORMS.get(name, name)
        return name + equals + value

    def _words_in(self, path: Path) -> list[str]:
        try:
            settings = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            self.error(f"--config {path} cannot be read: {error}")
        if not isinstance(settings, dict):
            self.error(f"--config {path} must map flags' names to their values.")
        words = []
        for name, value in settings.items():
            flag = self._respell(f"--{name}")
            takes_several = getattr(self._option_string_actions.get(flag), "nargs", None) == "+"
            if isinstance(value, bool):
                words.append(flag if value else f"--no-{flag[2:]}")
            elif isinstance(value, list) and takes_several:
                words += [flag, *map(_as_word, value)]
            elif value is not None:
                words.append(f"{flag}={_as_word(value)}")
        return words


def _fold_dotted(words: Iterable[str]) -> list[str]:
    """`--flag.a.b 1` becomes `--flag '{"a": {"b": 1}}'`."""
    plain: list[str] = []
    folded: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"--[\w-]+(\.[\w-]+)+", name):
            plain.append(word)
            continue
        *parents, key = name.split(".")
        target = functools.reduce(lambda table, parent: table.setdefault(parent, {}), parents, folded)
        target[key] = value if equals else next(remaining, "")
        with contextlib.suppress(ValueError):
            target[key] = json.loads(target[key])
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in folded.items()]


def _as_word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
