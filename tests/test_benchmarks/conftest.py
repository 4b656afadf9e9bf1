import pytest


@pytest.fixture(autouse=True)
def _peers_are_compiled_once(monkeypatch):
    """Each peer's process imports transformers, most of which is compiling unless that is kept."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
