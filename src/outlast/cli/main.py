"""The `outlast` command."""

import argparse
import functools
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import outlast
from outlast.api.args import DEFAULT_MODEL, EngineArgs
from outlast.api.options import add_flags, values_of
from outlast.cli.parsing import FlexibleArgumentParser
from outlast.cluster.options import ClusterOptions
from outlast.common.environment import keep_torch_out
from outlast.common.errors import OutlastError
from outlast.common.logs import configure_logging
from outlast.jobs.options import BatchOptions
from outlast.server.options import ServerOptions

_COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible HTTP API.",
    "chat": "Chat with a model in the terminal.",
    "batch": "Answer every row of a dataset. Repeat the command to resume where it stopped.",
    "run-batch": "The same under vLLM's name, for OpenAI's batch format.",
    "doctor": "Say what Outlast will use here, and whether a model fits and how fast, without its weights.",
    "run": "Run a command in which the `vllm` package and executable are Outlast.",
}


def main(argv: Sequence[str] | None = None, *, default_host: str | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="outlast",
        usage="outlast COMMAND ...",
        description="\n".join(f"{name:11}{meaning}" for name, meaning in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"outlast {outlast.__version__}")
    parser.add_argument("command", choices=_COMMANDS, help="each has its own --help")
    words = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(words[:1]).command
    try:
        if command == "run":
            _run(words[1:])
        elif command == "serve":
            _serve(words[1:], default_host)
        elif command == "chat":
            _chat(words[1:])
        elif command == "doctor":
            _doctor(words[1:])
        else:
            _batch(command, words[1:])
    except OutlastError as error:
        sys.exit(f"outlast {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser(command: str, usage: str, *kinds: Any, **defaults: Any) -> FlexibleArgumentParser:
    parser = FlexibleArgumentParser(
        prog=f"outlast {command}",
        usage=f"%(prog)s {usage} [options]",
        description=_COMMANDS[command],
        allow_abbrev=False,
    )
    parser.add_argument("--config", help="A YAML file of these options. The command line overrides it.")
    for options in kinds:
        add_flags(options, parser)
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(**defaults)
    return parser


def _parse(command: str, words: list[str], *kinds: Any, usual_model: str = DEFAULT_MODEL, **defaults: Any) -> list[Any]:
    """Parses a command line into `EngineArgs`, followed by an instance of each options class in `kinds`."""
    parser = _parser(command, "[MODEL]", *kinds, model=None, **defaults)
    parser.add_argument(
        "name", nargs="?", metavar="MODEL", help=f"The same as --model. Default: {usual_model or 'none'}."
    )
    parsed = parser.parse_args(words)
    if parsed.name and parsed.name != parsed.model and any(word.partition("=")[0] == "--model" for word in words):
        parser.error(f"both {parsed.name!r} and --model {parsed.model!r} name the model.")
    for name in ("api_key", "served_model_name"):
        if not (parsed.name or parsed.model) and len(getattr(parsed, name, None) or ()) > 1:
            parser.error(f"--{name.replace('_', '-')} took several values and no model is named. Put MODEL first.")
    parsed.model = parsed.name or parsed.model or usual_model
    keep_torch_out()
    return _options(parsed, *kinds)


def _options(parsed: argparse.Namespace, *kinds: Any) -> list[Any]:
    """Builds `EngineArgs` and an instance of each of `kinds`. A flag that both declare goes to the latter."""
    own = [values_of(kind, parsed) for kind in kinds]
    rest = {
        name: value for name, value in values_of(EngineArgs, parsed).items() if not any(name in each for each in own)
    }
    return [EngineArgs(**rest), *(kind(**values) for kind, values in zip(kinds, own, strict=True))]


def _serve(words: list[str], default_host: str | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until uvicorn runs: PID 1 has no default handler
    engine_args, options, cluster = _parse("serve", words, ServerOptions, ClusterOptions, host=default_host)
    configure_logging("uvicorn")
    from outlast.server.run import serve

    if cluster.replicas:
        from outlast.cluster.serving import engine_on_replicas

        serve(engine_args, options, functools.partial(engine_on_replicas, cluster))
    else:
        serve(engine_args, options)


def _chat(words: list[str]) -> None:
    from outlast.cli.chat import ChatOptions, chat

    chat(*_parse("chat", words, ChatOptions, disable_log_stats=True, seed=None))


def _doctor(words: list[str]) -> None:
    from outlast.cli.doctor import doctor

    doctor(*_parse("doctor", words, usual_model=""))


def _batch(command: str, words: list[str]) -> None:
    parser = _parser(command, "INPUT -o OUTPUT [--model MODEL]", BatchOptions, ClusterOptions, disable_log_stats=True)
    files = parser.add_argument_group("files")
    files.add_argument(
        "input", nargs="?", metavar="INPUT", help="JSON Lines, a JSON array, CSV, TSV, Excel, Parquet or text."
    )
    files.add_argument("-i", "--input-file", help="The same as INPUT.")
    files.add_argument("-o", "--output-file", "--output", help="JSON Lines. OUTPUT.state is kept beside it.")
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
