"""Our flags against vLLM's source: those that it defines, and the commands that it publishes."""

import ast
import contextlib
import dataclasses
import re
import shlex

import pytest
import yaml

from outlast import EngineArgs, InvalidInputError
from outlast.api.resolving import settings
from outlast.cli import main
from outlast.jobs.options import BatchOptions
from outlast.server import run
from outlast.server.options import ServerOptions
from tests.support import published

pytestmark = pytest.mark.slow

ENGINE, SERVER, BATCH = "engine/arg_utils.py", "entrypoints/common/cli_args.py", "entrypoints/launchers/run_batch.py"
OUR_MODELS = re.compile(
    r"(?i)/(meta-)?(llama-[23]|qwen2|qwen3(\.[56])?-(?!next|asr|omni|embed|rerank|forced|tts)|qwq|gemma-[234]-|gpt-oss|"
    r"phi-3(-|\.5-mini)|phi-4-(mini|reas)|mistral-7b|smol|llava-1\.5)"
)
FOLDERS = ("docs", "examples", "recipes", "tests/evals")
PLACEHOLDERS = r"\$|<[\w -]+>| \[|media-path /path/to|--config "  # for the reader to fill in
# What some of the published commands ask for, and Outlast does not have.
LACKING = """
    config_format disable_sliding_window enable_offline_docs enable_per_request_metrics enable_prompt_embeds
    enable_return_routed_experts enable_scale_out enable_sleep_mode kv_transfer_config load_format
    logging_config media_io_kwargs.image profiler_config quantization quantization_config tokens_only tool_server
    watermark_config weight_transfer_config
"""


def nodes(path):
    return ast.walk(ast.parse((published.vllm_source() / "vllm" / path).read_text()))


def fields_in(path, classes):
    """Maps each field of the classes to its annotation."""
    bodies = (node.body for node in nodes(path) if isinstance(node, ast.ClassDef) and node.name in classes)
    lines = (line for body in bodies for line in body if isinstance(line, ast.AnnAssign))
    return {line.target.id: ast.unparse(line.annotation) for line in lines if not line.target.id.startswith("_")}


def spellings_in(path):
    calls = (node for node in nodes(path) if isinstance(node, ast.Call))
    calls = (call for call in calls if getattr(call.func, "attr", "") == "add_argument")
    names = ([each.value for each in call.args if isinstance(each, ast.Constant)] for call in calls)
    return [each for each in names if each and each[0].startswith("--")]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        (ServerOptions, {SERVER: ["BaseFrontendArgs", "FrontendArgs"]}),
        (BatchOptions, {SERVER: ["BaseFrontendArgs"], BATCH: ["BatchFrontendArgs"]}),
    ],
)
def test_every_flag_is_sorted_and_takes_what_it_does_in_vllm(options, fields):
    parser = main._parser("serve", "", options)
    known = parser._option_string_actions
    annotations = fields_in(ENGINE, ["EngineArgs", "AsyncEngineArgs"])
    assert annotations.keys() - {field.name for field in dataclasses.fields(EngineArgs)} == set()
    for path, classes in fields.items():
        annotations |= fields_in(path, classes)
    assert len(annotations) > 300
    flags = {f"--{name.replace('_', '-')}": annotation for name, annotation in annotations.items()}
    assert flags.keys() - known.keys() == {"--input-file", "--output-file"} & flags.keys()  # `outlast batch` adds those
    for flag, annotation in flags.items():
        if flag in known:
            assert (known[flag].nargs == 0) == (annotation in ("bool", "bool | None")), flag
            is_json = flag.startswith("--allowed-") or flag in ("--middleware", "--device-ids")
            assert known[flag].nargs == "+" or is_json or not annotation.startswith(("list", "set")), flag
    for first, *others in spellings_in(ENGINE) + (spellings_in(SERVER) if options is ServerOptions else []):
        assert first in known
        assert {parser._respell(other) for other in others} <= {first}


def published_commands():
    """Yields vLLM's published commands for families that we run. Its recipes list each feature's flags apart."""

    def flag_lists(tree):
        for key, value in tree.items():
            if key in ("args", "base_args", "extra_args"):
                yield list(map(str, value))
            elif isinstance(value, dict):
                yield from flag_lists(value)

    for path in sorted(path for folder in FOLDERS for path in (published.vllm_source() / folder).rglob("*")):
        if path.suffix not in (".md", ".sh", ".py", ".yaml") or not OUR_MODELS.search(text := path.read_text()):
            continue
        for line in re.findall(r"vllm serve ([^\n`]*)", re.sub(r"\\\s*\n", " ", text)):
            line = re.split(r" (?:&|\||2?>|\.\.\.)", line)[0]
            if OUR_MODELS.search(line.partition(" ")[0]) and not re.search(PLACEHOLDERS, line):
                with contextlib.suppress(ValueError):  # its quotes go on in another line
                    yield shlex.split(line, comments=True)
        is_config = path.suffix == ".yaml" and re.search("(?m)^(server_args|meta):", text)
        config = yaml.load(text, yaml.CSafeLoader) if is_config else {}
        if OUR_MODELS.search(model := config.get("model_name", "")):
            yield [model, *shlex.split(config["server_args"])]
        elif OUR_MODELS.search(model := config.get("model", {}).get("model_id", "")):
            yield from ([model, *flags] for flags in flag_lists(config))


class ReachedModel(Exception):
    pass


def test_published_commands_start_or_are_refused_for_a_feature_that_we_lack(monkeypatch):
    def reach_model(*_, **__):
        raise ReachedModel

    monkeypatch.setattr(settings, "resolve_model", reach_model)
    monkeypatch.setattr(main, "keep_torch_out", lambda: None)
    monkeypatch.chdir(published.vllm_source())  # they name its chat templates
    started, refused = 0, set()
    for words in {tuple(words[1:]): words for words in published_commands()}.values():
        try:
            [listed], options, _ = main._parse_serve(words)
            run.checked(options)
            settings.resolve(run.checked_model(listed).args, "native")
        except ReachedModel:
            started += 1
        except InvalidInputError as error:
            refused.add(error.parameter)
    assert refused == set(LACKING.split())
    assert started > 180
