import pytest

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.scripted.engine import ScriptedEngine
from devtools.scripted.ranks import start_ranks


@pytest.fixture(scope="session")
def hybrid_ranks(hybrid):
    with start_ranks(hybrid, pp=3, max_mamba_cache_size=48) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def canary_ranks(hybrid):
    with start_ranks(hybrid, pp=3, max_mamba_cache_size=48, canary=True) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def dense_ranks():
    with start_ranks(cached_model("tiny-llama"), pp=3) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def dense_oracle():
    return Oracle(cached_model("tiny-llama"))


@pytest.fixture
def engine(hybrid_ranks, hybrid_oracle):
    return ScriptedEngine(hybrid_ranks, hybrid_oracle)


@pytest.fixture
def canary_engine(canary_ranks, hybrid_oracle):
    return ScriptedEngine(canary_ranks, hybrid_oracle)


@pytest.fixture
def dense_engine(dense_ranks, dense_oracle):
    return ScriptedEngine(dense_ranks, dense_oracle)


@pytest.fixture(params=["engine", "dense_engine"], ids=["hybrid", "dense"])
def any_engine(request):
    return request.getfixturevalue(request.param)
