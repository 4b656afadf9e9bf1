"""List a checkout's public names, one a line: `python tests/released.py FOLDER`.

`released.txt` is that list for the last release. Write it again at each release, and only then, on
Linux, where Triton imports. Keep the old list's lines that the new one lacks: a name that a module
now imports or inherits still has its users.
"""

import dataclasses
import importlib
import inspect
import sys
import typing
from pathlib import Path

_PLAIN = (bool, int, float, str, type(None))


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    """A plain default as it is, and any other as `...`."""
    parts = value if isinstance(value, tuple) else [value]
    plain = value is inspect.Parameter.empty or all(type(part) in _PLAIN for part in parts)
    return value if plain else _Text("...")


def signature(function):
    """Names, order and plain defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]
    return inspect.Signature(bare)


def choices(hint):
    """The values of every Literal in a type."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [value for part in typing.get_args(hint) for value in choices(part)]


def flags(args):
    """(name, default, choices) of each flag, with the groups flattened."""
    hints = typing.get_type_hints(type(args))
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if dataclasses.is_dataclass(value):
            yield from flags(value)
        else:
            yield field.name, value, choices(hints[field.name])


def _listing(name):
    module = importlib.import_module(name)
    for key, value in vars(module).items():
        if key.startswith("_") or inspect.ismodule(value):
            continue
        if key.isupper() and not callable(value) and key != "TYPE_CHECKING":
            yield f"{name}:{key}"
        elif callable(value) and getattr(value, "__module__", None) == name:
            own_init = not inspect.isclass(value) or {"__init__", "_fields"} & vars(value).keys()
            yield f"{name}:{key}{signature(value) if own_init else ''}"
            yield from _members(f"{name}:{key}", value) if inspect.isclass(value) else ()
    if "." not in name and hasattr(module, "Args"):
        for flag, default, allowed in flags(module.Args()):
            yield f"{name} --{flag} {(default, allowed)!r}"


def _members(name, cls):
    fields = getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ())
    for key in vars(cls):
        if (not key.startswith("_") or key == "__call__") and key not in fields:
            member = getattr(cls, key)
            yield f"{name}.{key}{signature(member) if callable(member) else ''}"


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(root))
    for pattern in ("*.py", "infra/**/*.py", "kernels/*.py", "tasks/*.py"):
        for file in sorted(root.glob(pattern)):
            if file.stem != "__init__":
                print(*_listing(".".join(file.relative_to(root).with_suffix("").parts)), sep="\n")
