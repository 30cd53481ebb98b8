import pytest

from outlast import EngineArgs
from outlast.cli.main import main
from outlast.cli.parsing import FlexibleArgumentParser


def parse(*words):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.add_argument("--config")
    return EngineArgs.from_cli_args(parser.parse_args(words))


def test_spellings():
    got = parse(
        "--max_model_len", "4k", "--kv-cache-memory-bytes=1.5G", "-tp", "2", "--no-enable_prefix_caching", "--model=a_b"
    )
    assert got == EngineArgs(
        "a_b", max_model_len=4000, kv_cache_memory_bytes=3 << 29, tensor_parallel_size=2, enable_prefix_caching=False
    )
    assert [parse("--max-model-len", text).max_model_len for text in ("1K", "auto", "-1")] == [1024, None, None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_config_file(tmp_path, encoding):
    lines = ["model: m", "max_num_seqs: 4", "seed: 1", "served-model-name: [a, b]", "enable-prefix-caching: false"]
    (tmp_path / "c.yaml").write_text("\r\n".join([*lines, "hf-overrides: {x: 1}", "revision:"]), encoding)
    assert parse("--seed=2", "--config", str(tmp_path / "c.yaml")) == EngineArgs(
        "m", max_num_seqs=4, seed=2, served_model_name=["a", "b"], enable_prefix_caching=False, hf_overrides={"x": 1}
    )


def test_a_config_file_has_negated_and_dotted_keys(tmp_path):
    (tmp_path / "c.yaml").write_text("no-enable-prefix-caching: true\nno-speculation: false\nhf_overrides.a_b: false")
    got = parse("--config", str(tmp_path / "c.yaml"))
    assert (got.enable_prefix_caching, got.speculation, got.hf_overrides) == (False, True, {"a_b": False})


def test_an_unknown_flag_gets_a_suggestion(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("max-modle-len: 5")
    for words in (["--max-modle-len", "5"], ["--config", str(tmp_path / "c.yaml")]):
        with pytest.raises(SystemExit):
            parse(*words)
        assert "unknown argument --max-modle-len. Did you mean --max-model-len?" in capsys.readouterr().err


def test_dotted_keys_build_json():
    got = parse("--hf-overrides.a.b", "1", "--hf-overrides.c=x", "-O3")
    assert (got.hf_overrides, got.optimization_level) == ({"a": {"b": 1}, "c": "x"}, 3)
    got = parse("-cc.a+", "x,y", "--compilation_config.a+=z", "-cc.b", "true", "-ep", "--disable-prefix-caching")
    assert got.compilation_config == {"a": ["x", "y", "z"], "b": True}
    assert (got.enable_expert_parallel, got.enable_prefix_caching) == (True, False)


@pytest.mark.parametrize("words", [["--api-key", "K", "model"], ["--model", "M", "--trust-remote-code", "True"]])
def test_a_model_is_never_guessed(words, capsys):
    with pytest.raises(SystemExit):
        main(["serve", *words])
    assert "model" in capsys.readouterr().err.splitlines()[-1]
