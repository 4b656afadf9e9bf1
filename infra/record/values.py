"""A script's values as JSON and named tensors, and back again. Nothing is pickled.

JSON's own values stand for themselves; all others are objects with a `__kind__`. A value's path,
such as `state.pending['rollout'].lengths`, names its tensor in the checkpoint and in messages.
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
_SEQUENCES: dict[str, Any] = {t.__name__: t for t in (list, tuple, set, deque)}
_MAPPINGS: dict[str, Any] = {t.__name__: t for t in (dict, OrderedDict, Counter, defaultdict)}


class Encoder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: dict[str, Tensor] = {}  # not copies
        self.fixed: dict[str, str] = {}  # what can be filled but not made, described by its path
        self.stateful: dict[str, Any] = {}  # objects with a state_dict(), by path
        self._seen: dict[int, tuple[str, Any]] = {}  # holds each value, so that no id is reused

    def entry(self, value: Any, path: str) -> Any:
        """A value that the script holds by name, and that must therefore be restored in place."""
        require(
            not isinstance(value, (*_PLAIN, tuple)),
            f"{path} is of type {type(value).__name__}, which cannot be restored in place; give "
            "run.resumable a dict or a dataclass that holds it",
        )
        if isinstance(value, Tensor):
            self.fixed[path] = f"tensor of shape {list(value.shape)}"
            self._seen[id(value)] = path, value
            return self._tensor(value, path)
        try:
            if _is_record(value) and id(value) not in self._seen:
                self._seen[id(value)] = path, value
                return self._attributes(value, path)
            return self._encode(value, path)
        except RecursionError:
            raise UsageError(f"{path} contains itself, so it cannot be saved") from None

    def _encode(self, value: Any, path: str) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._seen:
            return {_KIND: "same", "as": self._seen[id(value)][0]}
        tree = self._new(value, path)
        if not isinstance(value, tuple):
            self._seen[id(value)] = path, value
        return tree

    def _new(self, value: Any, path: str) -> Any:
        kind = type(value).__name__
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if _has_state(value):
            self.fixed[path], self.stateful[path] = kind, value
            return {_KIND: "stateful", "state": self._encode(value.state_dict(), path + "()")}
        if _field_names(type(value)) is not None:
            names = {"class": type(value).__qualname__, "module": type(value).__module__}
            return {_KIND: "record", **names, "fields": self._attributes(value, path)}
        if type(value) is list and set(map(type, value)).issubset(_PLAIN):  # such as token ids
            return value.copy()
        if type(value) in _SEQUENCES.values():
            items = [self._encode(x, f"{path}[{i}]") for i, x in enumerate(value)]
            return {_KIND: kind, "items": items, "maxlen": getattr(value, "maxlen", None)}
        if type(value) in _MAPPINGS.values():
            if isinstance(value, defaultdict):
                self.fixed[path] = kind
            keys = [self._encode(key, f"{path}.keys[{i}]") for i, key in enumerate(value)]
            items = [self._encode(x, f"{path}[{key!r}]") for key, x in value.items()]
            return {_KIND: kind, "keys": keys, "items": items}
        raise UsageError(
            f"{path} is of type {kind}, which a checkpoint cannot hold; use tensors, numbers, "
            "text, lists, dicts, dataclasses, or objects with state_dict() and load_state_dict()"
        )

    def _attributes(self, value: Any, path: str) -> dict[str, Any]:
        names = dict.fromkeys([*(_field_names(type(value)) or ()), *getattr(value, "__dict__", ())])
        return {k: self._encode(getattr(value, k), f"{path}.{k}") for k in names}

    def _tensor(self, x: Tensor, path: str) -> dict[str, Any]:
        dtype = str(x.dtype).removeprefix("torch.")
        require(
            dtype in DTYPES and x.layout == torch.strided and not x.is_meta,
            f"{path} is a tensor that a checkpoint cannot hold; make it dense, and one of "
            + ", ".join(DTYPES),
        )
        if _is_fixed(x):
            self.fixed[path] = f"tensor of shape {list(x.shape)}"
        self.tensors[path] = x.detach()
        # All others follow the model, should a run go on with another --device.
        host = x.is_cpu and (self._device.type != "cpu" or x.ndim == 0)
        return {_KIND: "tensor", "shape": list(x.shape), "dtype": dtype, "host": host}


class Decoder:
    """Restores in place whatever is there already. Load into `tensors`, and then call `finish`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: dict[str, Tensor] = {}
        self._done: dict[str, Any] = {}  # by path
        self._filled: dict[int, Any] = {}  # by id: what began as one object may be two by now
        self._loads: list[Callable[[], Any]] = []
        self._find_class = functools.cache(_find_class)

    def entry(self, tree: Any, live: Any, path: str) -> None:
        if isinstance(live, Tensor):
            self._done[path], self.tensors[path] = live, live.detach()
        elif _is_record(live) and isinstance(tree, dict) and _KIND not in tree:
            self._done[path] = live
            self._set_attributes(live, tree, path)
        elif self._decode(tree, live, path) is not live:
            raise ValueError(f"its {path} is of another type")

    def finish(self) -> None:
        for load in self._loads:
            load()

    def _decode(self, tree: Any, live: Any, path: str) -> Any:
        if isinstance(tree, _PLAIN):
            return tree
        if isinstance(tree, list):
            tree = {_KIND: "list", "items": tree}
        elif _KIND not in tree:
            tree = {_KIND: "dict", "keys": list(tree), "items": list(tree.values())}
        if tree[_KIND] == "same":
            return self._done[tree["as"]]
        if id(live) in self._filled:
            live = live.clone() if isinstance(live, Tensor) else None
        self._filled[id(live)] = live
        self._done[path] = self._new(tree, live, path)
        return self._done[path]

    def _new(self, tree: dict[str, Any], live: Any, path: str) -> Any:
        kind = tree[_KIND]
        if kind == "tensor":
            return self._tensor(tree, live, path)
        if kind == "stateful":
            if not _has_state(live):
                raise ValueError(f"its {path} has a state_dict(), and the script's has none")
            state = self._decode(tree["state"], _blank_state(live), path + "()")
            self._loads.append(functools.partial(live.load_state_dict, state))
            return live
        if kind == "record":
            return self._record(tree, live, path)
        if kind in _SEQUENCES:
            return self._sequence(tree, live, path)
        return self._mapping(tree, live, path)

    def _tensor(self, tree: dict[str, Any], live: Any, path: str) -> Tensor:
        if tree["dtype"] not in DTYPES:
            raise ValueError(f"its {path} has no known dtype")
        dtype = getattr(torch, tree["dtype"])
        fits = isinstance(live, Tensor) and list(live.shape) == tree["shape"]
        if not (fits and (live.dtype == dtype or _is_fixed(live))):
            device = "cpu" if tree["host"] else self._device
            live = torch.empty(tree["shape"], dtype=dtype, device=device)
        self.tensors[path] = live.detach()
        return live

    def _record(self, tree: dict[str, Any], live: Any, path: str) -> Any:
        if type(live).__qualname__ == tree["class"] and _field_names(type(live)) is not None:
            cls = type(live)
        else:
            cls = self._find_class(tree["class"], tree["module"], frozenset(tree["fields"]))
        if issubclass(cls, tuple):
            items = self._decode_attributes(live, tree["fields"], path)
            return tuple.__new__(cls, [items[name] for name in _field_names(cls) or ()])
        record = live if type(live) is cls else object.__new__(cls)
        self._set_attributes(record, tree["fields"], path)
        return record

    def _decode_attributes(self, live: Any, trees: dict[str, Any], path: str) -> dict[str, Any]:
        if any(name.startswith("__") for name in trees):
            raise ValueError(f"its {path} has a field that is not data")
        return {k: self._decode(x, getattr(live, k, None), f"{path}.{k}") for k, x in trees.items()}

    def _set_attributes(self, record: Any, trees: dict[str, Any], path: str) -> None:
        for name, value in self._decode_attributes(record, trees, path).items():
            object.__setattr__(record, name, value)  # also if it is frozen

    def _sequence(self, tree: dict[str, Any], live: Any, path: str) -> Any:
        cls = _SEQUENCES[tree[_KIND]]
        old = iter(live if type(live) is cls else ())
        trees = enumerate(tree["items"])
        items = [self._decode(x, next(old, None), f"{path}[{i}]") for i, x in trees]
        if cls is tuple or type(live) is not cls:
            return deque(items, tree["maxlen"]) if cls is deque else cls(items)
        live.clear()
        (live.update if cls is set else live.extend)(items)
        return live

    def _mapping(self, tree: dict[str, Any], live: Any, path: str) -> Any:
        mapping = live if isinstance(live, dict) else _MAPPINGS[tree[_KIND]]()
        items = {}
        for i, (key_tree, item) in enumerate(zip(tree["keys"], tree["items"], strict=True)):
            key = self._decode(key_tree, None, f"{path}.keys[{i}]")
            items[key] = self._decode(item, mapping.get(key), f"{path}[{key!r}]")
        mapping.clear()
        mapping.update(items)
        return mapping


class _LikeWeight(dict[str, Any]):
    """An optimiser's state for one weight before its first step: sharded as that weight is."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def get(self, key: str, default: Any = None) -> Tensor:
        return torch.empty_like(self._weight)


def _blank_state(owner: Any) -> Any:
    if not isinstance(owner, torch.optim.Optimizer):
        return owner.state_dict()
    weights = (p for group in owner.param_groups for p in group["params"])
    return {"state": {i: _LikeWeight(p) for i, p in enumerate(weights)}}


def _is_fixed(x: Tensor) -> bool:
    """A new tensor could not stand in for a sharded or a trained one."""
    return dtensors.is_sharded(x) or (x.requires_grad and x.is_leaf)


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
