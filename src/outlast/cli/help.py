"""Writes a command's help: the common flags for `-h`, and all of them under headings for `--help`."""

import argparse
import json
import textwrap
from typing import Any

from outlast.api.options import count, length, pairs
from outlast.cli.headings import COMMON, HEADINGS
from outlast.cli.parsing import FlexibleArgumentParser

_METAVARS: dict[object, str] = {int: "N", count: "N", length: "N", float: "X", json.loads: "JSON", pairs: "JSON"}
_ENDING = (
    "Sizes such as --max-model-len may be written 4k (4,000) or 4K (4,096), and likewise with M and G. "
    "vLLM's other flags are known too: each is ignored with a warning, or refused by name."
)


class Formatter(argparse.HelpFormatter):
    """Names a value by its kind, and never breaks a line inside a flag."""

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return _METAVARS.get(action.type) or action.dest.rpartition("_")[2].upper()

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


class _ShortHelp(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        print(parser.format_help(only_common=True), end="")
        parser.exit()


class CommandParser(FlexibleArgumentParser):
    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(
            prog=f"outlast {command}",
            usage=f"%(prog)s {usage} [options]",
            description=description,
            formatter_class=Formatter,
            allow_abbrev=False,
            add_help=False,
        )
        self._common = COMMON[command]
        self.add_argument(
            "-h", action=_ShortHelp, nargs=0, dest="short_help", default=argparse.SUPPRESS, help="The common options."
        )
        self.add_argument("--help", action="help", help="All options.")

    def format_help(self, *, only_common: bool = False) -> str:
        flags = {action.dest: action for action in self._actions if action.option_strings}
        sections = {"Arguments": [action for action in self._actions if not action.option_strings]}
        for heading, names in ({"Common options": self._common} | ({} if only_common else HEADINGS)).items():
            sections[heading] = [flags.pop(name) for name in names.split() if name in flags]
        sections["Other options"] = [] if only_common else list(flags.values())

        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for heading, actions in sections.items():
            formatter.start_section(heading)
            formatter.add_arguments(actions)
            formatter.end_section()
        formatter.add_text(f"`{self.prog} --help` lists all options." if only_common else _ENDING)
        return formatter.format_help()
