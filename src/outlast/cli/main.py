"""The `outlast` command."""

import argparse
import functools
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import outlast
from outlast.api.args import DEFAULT_MODEL, MODEL_HELP, EngineArgs
from outlast.api.options import add_flags, nonblank, values_of
from outlast.cli.chat.options import REMOTE_ENGINE_ARGS, ChatOptions
from outlast.cli.controls import without_controls
from outlast.cli.help import CommandParser, Formatter
from outlast.cli.model_list import listed_models, named_models
from outlast.cli.parsing import FlexibleArgumentParser
from outlast.cluster.options import ClusterOptions
from outlast.common.environment import keep_torch_out
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.garbage import collector_paused
from outlast.common.logs import configure_logging
from outlast.jobs.options import BatchOptions
from outlast.server.options import Listed, ModelOptions, ServerOptions

_COMMANDS = {
    "chat": "Chat with a model in the terminal.",
    "serve": "Serve one or more models, with a chat page and OpenAI's API.",
    "batch": "Answer every row of a dataset. Repeat the command to resume.",
    "run-batch": "Answer a file in OpenAI's batch format, as vLLM's command does.",
    "pull": "Download what `outlast serve` needs with the same arguments.",
    "list": "List the downloaded models.",
    "rm": "Delete downloaded models.",
    "doctor": "Check this machine, and whether a model fits and how fast it runs.",
    "run": "Run a program written for vLLM, with Outlast in vLLM's place.",
}


def main(argv: Sequence[str] | None = None, *, default_host: str | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    command = _command_in(words)
    try:
        if command == "run":
            _run(words[1:])
        elif command == "serve":
            _serve(words[1:], default_host)
        elif command == "chat":
            _chat(words[1:])
        elif command == "pull":
            _pull(words[1:])
        elif command in ("list", "rm"):
            _manage_downloads(command, words[1:])
        elif command == "doctor":
            _doctor(words[1:])
        else:
            _batch(command, words[1:])
    except OutlastError as error:
        sys.exit(without_controls(f"outlast {command}: {error}"))


def _command_in(words: list[str]) -> str:
    commands = "\n".join(f"  {name:11}{meaning}" for name, meaning in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="outlast",
        usage="outlast COMMAND [options]",
        description=f"Runs language models, in the terminal or behind an API.\n\nCommands:\n{commands}",
        epilog="`outlast COMMAND -h` shows a command's common options, and --help all of them.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"outlast {outlast.__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    if not words:
        parser.exit(2, parser.format_help())
    command: str = parser.parse_args(words[:1]).command
    return command


def _parser(command: str, usage: str, *kinds: Any, **defaults: Any) -> FlexibleArgumentParser:
    parser = CommandParser(command, usage, _COMMANDS[command])
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. The command line overrides it.")
    for options in kinds:
        add_flags(options, parser)
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(**defaults)
    return parser


def _parse_one_model(parser: FlexibleArgumentParser, words: list[str], without_one: str) -> argparse.Namespace:
    """Parses a command line that names at most one model. `model` is empty if it names none."""
    parser.add_argument("name", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} {without_one}")
    parser.set_defaults(model=None)
    parsed: argparse.Namespace = parser.parse_args(words)
    parsed.model = (named_models(parser, words, parsed, [parsed.name]) or [""])[0]
    keep_torch_out()
    return parsed


def _parse_serve(
    words: list[str], host: str | None = None, command: str = "serve"
) -> tuple[list[Listed], ServerOptions, ClusterOptions]:
    parser = _parser(command, "[MODEL ...]", ServerOptions, ClusterOptions, model=None, models=None, host=host)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="MODEL",
        help=f"{MODEL_HELP} Name several, or list them with their own options as `models` in --config. "
        f"Default: {DEFAULT_MODEL}.",
    )
    parser.config_lists = ("models",)
    parsed = parser.parse_args(words)
    each_own = listed_models(parser, words, parsed)
    keep_torch_out()
    _, options, cluster = _options(parsed, ServerOptions, ClusterOptions)
    if cluster.replicas and len(each_own) > 1:
        raise InvalidInputError("--replicas takes one model. Start a server for each.", "replicas")
    models = [
        Listed.of(_options(own, ServerOptions)[0], ModelOptions(**values_of(ModelOptions, own))) for own in each_own
    ]
    return models, options, cluster


def _options(parsed: argparse.Namespace, *kinds: Any) -> list[Any]:
    """Builds `EngineArgs` and an instance of each of `kinds`. A flag that both declare goes to the latter."""
    own = [values_of(kind, parsed) for kind in kinds]
    rest = {
        name: value for name, value in values_of(EngineArgs, parsed).items() if not any(name in each for each in own)
    }
    return [EngineArgs(**rest), *(kind(**values) for kind, values in zip(kinds, own, strict=True))]


def _serve(words: list[str], default_host: str | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until uvicorn runs: PID 1 has no default handler
    models, options, cluster = _parse_serve(words, default_host)
    configure_logging("uvicorn")
    with collector_paused():
        from outlast.server.run import serve

    if cluster.replicas:
        from outlast.cluster.serving import engine_on_replicas

        serve(models, options, functools.partial(engine_on_replicas, cluster))
    else:
        serve(models, options)


def _chat(words: list[str]) -> None:
    parser = _parser("chat", "[MODEL]", ChatOptions, disable_log_stats=True, seed=None)
    parsed = _parse_one_model(parser, words, f"Default: {DEFAULT_MODEL}, or with --url the server's first.")
    if parsed.url:
        for name in parser.given(words, values_of(EngineArgs, parsed).keys() - REMOTE_ENGINE_ARGS):
            parser.error(f"--{name.replace('_', '-')} has no meaning with --url. Give it to `outlast serve`.")
    else:
        parsed.model = parsed.model or DEFAULT_MODEL
    from outlast.cli.chat.loop import chat

    chat(*_options(parsed, ChatOptions))


def _pull(words: list[str]) -> None:
    models, _, _ = _parse_serve(words, command="pull")
    from outlast.cli.downloads import pull

    pull(models)


def _manage_downloads(command: str, words: list[str]) -> None:
    parser = FlexibleArgumentParser(
        prog=f"outlast {command}", description=_COMMANDS[command], formatter_class=Formatter, allow_abbrev=False
    )
    if command == "rm":
        parser.add_argument("names", nargs="+", metavar="MODEL", help="As `outlast list` names it, or a repository.")
    parser.add_argument("--download-dir", type=nonblank, help="The download cache. Default: Hugging Face's own.")
    parsed = parser.parse_args(words)
    keep_torch_out()
    from outlast.cli import downloads

    if command == "rm":
        downloads.remove(parsed.names, parsed.download_dir)
    else:
        downloads.list_downloads(parsed.download_dir)


def _doctor(words: list[str]) -> None:
    parsed = _parse_one_model(_parser("doctor", "[MODEL]"), words, "Without one, it reports on this machine alone.")
    from outlast.cli.doctor import doctor

    doctor(*_options(parsed))


def _batch(command: str, words: list[str]) -> None:
    parser = _parser(command, "INPUT -o OUTPUT [--model MODEL]", BatchOptions, ClusterOptions, disable_log_stats=True)
    parser.add_argument(
        "input", nargs="?", metavar="INPUT", help="JSON Lines, a JSON array, CSV, TSV, Excel, Parquet or text."
    )
    parser.add_argument("-i", "--input-file", metavar="INPUT", help="The same as INPUT.")
    parser.add_argument(
        "-o", "--output-file", "--output", metavar="OUTPUT", help="JSON Lines. OUTPUT.state is kept beside it."
    )
    parsed = parser.parse_args(words)
    if bool(parsed.input) == bool(parsed.input_file) or not parsed.output_file:
        parser.error("name one input file, and the output with -o.")
    if command == "run-batch":
        parsed.input_format = parsed.input_format or "jsonl"
        parsed.served_model_name = parsed.served_model_name or parsed.model
    keep_torch_out()
    from outlast.cli.batch import batch

    options = _options(parsed, BatchOptions, ClusterOptions)
    batch(Path(parsed.input or parsed.input_file), Path(parsed.output_file), *options)


def _run(words: list[str]) -> None:
    from outlast.cli.run import run

    if not words or words[0] in ("-h", "--help"):
        print(f"usage: outlast run COMMAND [ARGUMENT ...]\n\n{_COMMANDS['run']}")
        sys.exit(0 if words else 2)
    run(words[1:] if words[0] == "--" and words[1:] else words)
