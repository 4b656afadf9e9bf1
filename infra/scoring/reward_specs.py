"""What a word of `--reward` names: a server, a function, or else a model."""

from types import ModuleType

from infra.rows.tasks import find_task


def is_server(spec: str) -> bool:
    return spec.lower().startswith(("http://", "https://"))


def find_function(spec: str) -> tuple[str, ModuleType, str] | None:
    """For `task`, `file.py` or either with `:function`: that source, its module, and the name."""
    if not is_server(spec):
        for source, _, name in [(spec, "", "reward"), spec.rpartition(":")]:
            if module := find_task(source):
                return source, module, name
    return None


def is_model(spec: str) -> bool:
    return not is_server(spec) and find_function(spec) is None
