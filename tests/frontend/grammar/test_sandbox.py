import psutil
import pytest

from outlast.frontend.grammar import sandbox


@pytest.fixture
def box():
    opened = sandbox.Sandbox()
    yield opened
    opened.close()


def validate(box, schema="{}"):
    return box.run("validate_values", 0.4, schema=schema, texts=["1"])


def process_of(box):
    [kept] = box._idle
    return psutil.Process(kept.popen.pid)


def test_a_process_is_used_again_replaced_if_killed_and_ended_at_the_close(box):
    validate(box)
    first = process_of(box)
    assert (validate(box), process_of(box)) == ({}, first)
    first.kill()
    assert "minimum" in validate(box, '{"minimum": 2}')["miss"]
    second = process_of(box)
    box.close()
    assert not any(each.is_running() for each in (first, second))


def test_an_idle_process_ends(box, monkeypatch):
    monkeypatch.setattr(sandbox, "_IDLE_S", 0.2)
    validate(box)
    process, timer = process_of(box), box._idle[0]._timer
    timer.join()
    assert not process.is_running()
