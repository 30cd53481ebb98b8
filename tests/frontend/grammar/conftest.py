import pytest

from benchmarks.schemas import Frontend


@pytest.fixture(scope="session")
def frontend():
    """Compiles and validates as an engine does, over a vocabulary of bytes and with no model."""
    shared = Frontend()
    yield shared
    shared.grammars.sandbox.close()
