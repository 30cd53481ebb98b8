import pytest

from tests.support import eager_drafts


@pytest.fixture
def eager(faults, monkeypatch):
    """The `faults` fixture, with workers that draft whenever they can."""
    monkeypatch.setenv(eager_drafts.VARIABLE, "1")
    return faults
