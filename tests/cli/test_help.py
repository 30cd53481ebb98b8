import argparse
import dataclasses
import re

import pytest

from outlast import EngineArgs
from outlast.cli import headings, main
from outlast.cli.chat.options import ChatOptions
from outlast.cluster.options import ClusterOptions
from outlast.jobs.options import BatchOptions
from outlast.server.options import ServerOptions


@pytest.fixture
def help_of(capsys, monkeypatch):
    def run(*words):
        with pytest.raises(SystemExit, match="0"):
            main.main(words)
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    return run


def flags_in(text):
    return re.findall(r"(?m)^  (?:-\w \w+, |-\w, )?(--[\w-]+)", text)


@pytest.mark.parametrize("command", ["", *main._COMMANDS])
def test_help_fits_the_terminal_and_every_flag_has_one_heading(help_of, command):
    text = help_of(*command.split(), "--help")
    assert text == help_of("help", *command.split())
    assert max(map(len, text.splitlines())) <= 80
    assert "Other options" not in text, "Give the new flag a place in cli/headings.py."
    assert len(flags_in(text)) == len(set(flags_in(text)))


@pytest.mark.parametrize("command", headings.COMMON)
def test_the_common_flags_come_first_and_are_the_short_help(help_of, command):
    common = [f"--{name.replace('_', '-')}" for name in headings.COMMON[command].split()]
    assert flags_in(help_of(command, "-h")) == common == flags_in(help_of(command, "--help"))[: len(common)]


def test_headings_name_only_flags_that_exist():
    kinds = (EngineArgs, ServerOptions, BatchOptions, ClusterOptions, ChatOptions)
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    named = set(" ".join(headings.HEADINGS.values()).split())
    assert named - fields == {"config", "help", "short_help", "input_file", "output_file"}


def test_engine_flags_work_on_a_parser_of_the_user():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert EngineArgs.from_cli_args(parser.parse_args(["--max-model-len=4k"])) == EngineArgs(max_model_len=4000)
    assert "--max-model-len" in parser.format_help()
