"""A script's values as JSON and named tensors, and back again. Nothing is pickled.

JSON's own values stand for themselves; all others are objects with a `__kind__` and their parts.
A value's path, such as `state.pending['rollout'].lengths`, names it in checkpoints and messages.
"""

import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from infra.dist import dtensors
from infra.errors import UsageError, require
from infra.record.checkpoint import DTYPES

_KIND = "__kind__"
_PLAIN = (NoneType, bool, int, float, str)
_CONTAINERS: dict[str, Any] = {
    t.__name__: t for t in (list, tuple, set, deque, dict, OrderedDict, Counter, defaultdict)
}


class Encoder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}  # not copies
        self.values: dict[str, Any] = {}  # all that are not plain, by the first path to each
        self._paths: dict[int, str] = {}  # by id

    def entry(self, value: Any, path: str) -> Any:
        """A value that the script holds by name, and that must therefore be restored in place."""
        require(
            not isinstance(value, (*_PLAIN, tuple)),
            f"{path} is of type {type(value).__name__}, which cannot be restored in place; give "
            "run.resumable a dict or a dataclass that holds it",
        )
        try:
            return self._encode(value, path, named=True)
        except RecursionError:
            raise UsageError(f"{path} contains itself, so it cannot be saved") from None

    def _encode(self, value: Any, path: str, named: bool = False) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._paths:
            return {_KIND: "same", "as": self._paths[id(value)]}
        if isinstance(value, Tensor):
            tree: Any = self._tensor(value, path)
        elif type(value) is list and set(map(type, value)).issubset(_PLAIN):  # such as token ids
            tree = value.copy()
        else:
            parts = _attributes(value) if named and _is_record(value) else _parts(value, path)
            tree = {key: self._encode(x, _below(path, key)) for key, x in parts.items()}
        self.values[path], self._paths[id(value)] = value, path
        return tree

    def _tensor(self, x: Tensor, path: str) -> dict[str, Any]:
        dtype = str(x.dtype).removeprefix("torch.")
        require(
            dtype in DTYPES and x.layout == torch.strided and not x.is_meta,
            f"{path} is a tensor that a checkpoint cannot hold; make it dense, and one of "
            + ", ".join(DTYPES),
        )
        self.tensors[path] = x.detach()
        # All others follow the model, should a run go on with another --device.
        host = x.is_cpu and (self.device.type != "cpu" or x.ndim == 0)
        return {_KIND: "tensor", "shape": list(x.shape), "dtype": dtype, "host": host}


class Decoder:
    """Fills what `live` found at the same path, if it can. Load `tensors`, then call `loads`."""

    def __init__(self, live: Encoder, shards: dict[str, Tensor]) -> None:
        """`shards`: by the path of an optimiser's state, the weight that it is sharded like."""
        self._live, self._shards = live, shards
        self.tensors: dict[str, Tensor] = {}
        self.loads: list[Callable[[], Any]] = []
        self._done: dict[str, Any] = {}  # by path
        self._find_class = functools.cache(_find_class)

    def decode(self, tree: Any, path: str) -> Any:
        if isinstance(tree, _PLAIN):
            return tree
        self._done[path] = self._build(tree, self._live.values.get(path), path)
        return self._done[path]

    def _build(self, tree: Any, live: Any, path: str) -> Any:
        if isinstance(tree, list):
            return _container(list, tree, live)
        if tree.get(_KIND) == "same":
            return self._done[tree["as"]]
        if tree.get(_KIND) == "tensor":
            return self._tensor(tree, live, path)
        parts = {key: self.decode(x, _below(path, key)) for key, x in tree.items()}
        kind = parts.pop(_KIND, None)
        if kind is None:  # what the script holds by name, or a dict of JSON inside that
            return _filled(live, parts) if _is_record(live) else parts
        if kind == "stateful":
            self.loads.append(functools.partial(live.load_state_dict, parts["()"]))
            return live
        if kind in _CONTAINERS:
            return _container(_CONTAINERS[kind], list(parts.values()), live)
        module, _, name = kind.partition(":")
        known = type(live).__qualname__ == name and _field_names(type(live)) is not None
        cls: Any = type(live) if known else self._find_class(name, module, frozenset(parts))
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [parts[key] for key in _field_names(cls) or ()])
        return _filled(live if known else object.__new__(cls), parts)

    def _tensor(self, tree: dict[str, Any], live: Any, path: str) -> Tensor:
        dtype = getattr(torch, tree["dtype"])
        if (weight := self._shards.get(path.rpartition("[")[0])) is not None:
            live = torch.empty_like(weight)
        fits = isinstance(live, Tensor) and list(live.shape) == tree["shape"]
        if not (fits and (live.dtype == dtype or unmakeable(live))):
            device = "cpu" if tree["host"] else self._live.device
            live = torch.empty(tree["shape"], dtype=dtype, device=device)
        self.tensors[path] = live.detach()
        return live


def unmakeable(value: Any) -> str | None:
    """Describes a value that a resume can fill, but that a new one could not stand in for."""
    if not isinstance(value, Tensor):
        configured = _has_state(value) or isinstance(value, defaultdict | deque)
        return type(value).__name__ if configured else None
    fixed = dtensors.is_sharded(value) or (value.requires_grad and value.is_leaf)
    return f"tensor of shape {list(value.shape)}" if fixed else None


def _parts(value: Any, path: str) -> dict[str, Any]:
    cls = type(value)
    if _has_state(value):
        return {_KIND: "stateful", "()": value.state_dict()}
    if _field_names(cls) is not None:
        return {_KIND: f"{cls.__module__}:{cls.__qualname__}"} | _attributes(value)
    require(
        cls in _CONTAINERS.values(),
        f"{path} is of type {cls.__name__}, which a checkpoint cannot hold; use tensors, numbers, "
        "text, lists, dicts, dataclasses, or objects with state_dict() and load_state_dict()",
    )
    if isinstance(value, dict):
        items = {f"[{key!r}]": x for key, x in value.items()}
        return {_KIND: cls.__name__, "keys": list(value)} | items
    return {_KIND: cls.__name__} | {f"[{i}]": x for i, x in enumerate(value)}


def _container(cls: Any, parts: list[Any], live: Any) -> Any:
    if cls is tuple:
        return tuple(parts)
    content = dict(zip(parts[0], parts[1:], strict=True)) if issubclass(cls, dict) else parts
    container = live if type(live) is cls else cls()
    container.clear()
    (container.extend if cls in (list, deque) else container.update)(content)
    return container


def _attributes(record: Any) -> dict[str, Any]:
    names = [*(_field_names(type(record)) or ()), *getattr(record, "__dict__", ())]
    return {name: getattr(record, name) for name in names}


def _filled(record: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        if name.startswith("__"):
            raise ValueError(f"its field {name} is not data")
        object.__setattr__(record, name, value)  # also if it is frozen
    return record


def _below(path: str, key: str) -> str:
    return f"{path}.{key}" if key.isidentifier() else path + key


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_record(value: Any) -> bool:
    """Whether its attributes are all that there is to it."""
    plain_class = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    has_attributes = plain_class or is_dataclass(type(value)) or type(value) is SimpleNamespace
    return has_attributes and not _has_state(value)


def _field_names(cls: type) -> tuple[str, ...] | None:
    """Those of a dataclass or a named tuple."""
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None)
    return tuple(field.name for field in fields(cls)) if is_dataclass(cls) else None


def _find_class(name: str, module: str, saved: frozenset[str]) -> Any:
    """Only among those that exist. A script's module depends on how it was started."""
    named = (cls for cls in _subclasses(object) if cls.__qualname__ == name)
    named = (cls for cls in named if not hasattr(cls, "__del__"))  # which would run on its fields
    found = [cls for cls in named if (own := _field_names(cls)) is not None and saved >= set(own)]
    if not found:
        raise ValueError(f"no dataclass {name} with the fields {sorted(saved)} is defined")
    return max(reversed(found), key=lambda cls: cls.__module__ == module)


def _subclasses(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _subclasses(child)
