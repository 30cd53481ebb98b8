import pytest

from outlast import InvalidInputError
from outlast.cli import main
from outlast.server.models.startup import check_names


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "keep_torch_out", lambda: None)

    def with_config(config, *words):
        (tmp_path / "c.yaml").write_text(config)
        return main._parse_serve([*words, "--config", str(tmp_path / "c.yaml")])[0]

    return with_config


def test_a_models_entry_overrides_the_command_line_which_overrides_the_file(parse):
    config = """
        seed: 1
        max-num-seqs: 4
        api-key: [one, two]
        models:
          - a
          - {model: b, seed: 3, tool_call_parser: hermes, hf-overrides.x: 1, enable-prefix-caching: false}
    """
    a, b = parse(config, "--seed=2")
    assert [(each.args.model, each.args.seed, each.args.max_num_seqs) for each in (a, b)] == [("a", 2, 4), ("b", 3, 4)]
    assert [each.options.tool_call_parser for each in (a, b)] == [None, "hermes"]
    assert [(each.args.hf_overrides, each.args.enable_prefix_caching) for each in (a, b)] == [
        (None, True),
        ({"x": 1}, False),
    ]


def test_models_on_the_command_line_replace_the_files_one(parse):
    assert [each.args.model for each in parse("model: c", "--seed=1", "a", "b")] == ["a", "b"]
    assert [each.args.model for each in parse("model: c")] == ["c"]


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ("models: [a, b]", ["c"], "both 'c' and `models`"),
        ("models: a", [], "must be a list"),
        ("models: []", [], "must be a list"),
        ("models: [{seed: 1}]", [], "options with a `model`"),
        ("models: [{model: a, api-key: k}]", [], "api-key is for the whole server"),
        ("models: [{model: a, replicas: 2}]", [], "replicas is for the whole server"),
        ("models: [{model: a, max-modle-len: 5}]", [], "Did you mean --max-model-len?"),
        ("", ["a", "b", "--served-model-name=c"], "--served-model-name is for one model"),
        ("tokenizer: t", ["a", "b"], "--tokenizer is for one model"),
    ],
)
def test_a_bad_list_is_refused(parse, capsys, config, words, cause):
    with pytest.raises(SystemExit):
        parse(config, *words)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("second", ["a", "'a:latest'", "{model: b, lora-modules: [a=path]}"])
def test_no_two_models_share_a_name(parse, second):
    with pytest.raises(InvalidInputError, match=r"different for each model.*'a'"):
        check_names(parse(f"models: [a, {second}]"))


def test_replicas_take_one_model(parse):
    with pytest.raises(InvalidInputError, match="--replicas takes one model"):
        parse("", "a", "b", "--replicas=2")
