import pytest

from outlast import LLM
from tests.support.encoders import save_pooling_model, write_modules


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    folder = save_pooling_model(tmp_path_factory.mktemp("embedder"), "bert")
    return write_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None), max_seq_length=300)


@pytest.fixture(scope="session")
def embedder(tiny_embedder):
    with LLM(tiny_embedder) as shared:
        yield shared


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    with LLM(save_pooling_model(tmp_path_factory.mktemp("reranker"), "bert", labels=1)) as shared:
        yield shared
