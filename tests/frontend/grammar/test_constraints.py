import pytest

from benchmarks.schemas import ByteTokenizer, allows, matcher_for
from outlast import InvalidInputError
from outlast.frontend.grammar.constraints import Enforcement, Enforcer
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from tests.support.agents import hermes_call, tools


class NoMarkers(ByteTokenizer):
    def marker_id(self, text):
        return None


def test_a_tool_that_is_slow_to_compile_does_not_block_the_others(frontend, monkeypatch):
    def run(job, cpu_s, **arguments):
        return (
            None if "Zürich" in arguments.get("source", "").replace("\\u00fc", "ü") else real(job, cpu_s, **arguments)
        )

    def enforce(*names):
        reply = ReplyFormat(tool_use=ToolUse.of(tools(*names), "required", False))
        return Enforcer(frontend.grammars, NoMarkers(), {}, tenant=1).with_calls(Enforcement(), reply)

    real = frontend.grammars.sandbox.run
    monkeypatch.setattr(frontend.grammars.sandbox, "run", run)
    enforced = enforce("weather", "clock")
    assert list(enforced.validation.refused_tools) == ["weather"]
    assert [allows(matcher_for(enforced), hermes_call("clock", each)) for each in ("{}", '{"a": 1}')] == [True, False]
    with pytest.raises(InvalidInputError, match=r"tool 'weather' .* too complex"):
        enforce("weather")
