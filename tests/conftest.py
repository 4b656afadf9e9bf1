import os

import pytest

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models run fastest on one thread


@pytest.fixture(autouse=True, scope="session")
def _own_token_cache(tmp_path_factory):
    """Keep tokenised test data out of the user's cache, but leave downloaded models there."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    from tiny import make_model

    return make_model(tmp_path_factory.mktemp("lm"))


@pytest.fixture(scope="session")
def tiny_rm(tmp_path_factory):
    from tiny import make_model

    return make_model(tmp_path_factory.mktemp("rm"), kind="reward", seed=1)
