"""A tool's schema is transformers', key for key, since templates print it."""

import enum
import json
import random
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from infra.errors import UsageError
from infra.text.schemas import tool_schema


class Unit(enum.Enum):
    C, F = "celsius", 2


def random_type(rng, depth=2):
    leaves = [int, float, str, bool, list, dict, tuple, Any, Unit, Literal["a", 1], Literal["x"]]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    a, b = random_type(rng, depth - 1), random_type(rng, depth - 1)
    return rng.choice([list[a], dict[str, a], tuple[a, b], a | b, a | None, a | b | None])


def random_tool(rng):
    def text(indent):
        more = ["", " Note: this.", f"\n{indent}    and: more", f"\n\n{indent}  Über (it)."]
        return "Some text." + "".join(rng.choices(more, k=2))

    names = rng.sample(["a", "city", "max_n", "b2"], rng.randint(0, 4))
    optional = rng.randint(0, len(names))
    scope = {}
    exec(f"def f({', '.join(n + '=1' * (i >= optional) for i, n in enumerate(names))}): ...", scope)
    indent, choices = rng.choice(["  ", "    ", "\t"]), ["", "", ' (choices: ["x ", 2])']
    entries = [
        f"{indent}{name}{rng.choice(['', ' (int)', '(list[str], optional)'])}:"
        + rng.choice([" ", "", f"\n{indent}{indent}"])
        + text(indent)
        + rng.choice(choices)
        for name in rng.sample(names, len(names))
    ]
    sections = [text(""), "Args:\n" + rng.choice(["\n", "\n\n"]).join(entries)][: 1 + bool(names)]
    sections += ["Returns:\n    `int`: " + text("    ")] * rng.randint(0, 1)
    sections += ["Raises:\n    ValueError: never."] * rng.randint(0, 1)
    scope["f"].__doc__ = "\n" + rng.choice(["\n", "\n\n"]).join(sections) + "\n"
    scope["f"].__annotations__ = {name: random_type(rng) for name in names}
    scope["f"].__annotations__ |= rng.choice([{}, {"return": random_type(rng)}, {"return": range}])
    return scope["f"]


def test_random_functions_get_the_schema_of_transformers():
    rng = random.Random(0)
    for tool in (random_tool(rng) for _ in range(500)):
        assert json.dumps(tool_schema(tool)) == json.dumps(get_json_schema(tool)), tool.__doc__


def test_a_method_leaves_out_self():
    class Door:
        async def knock(self, times: "int" = 1) -> None:
            """Knock.

            Args:
                times: How often.
            """

    assert json.dumps(tool_schema(Door().knock)) == json.dumps(get_json_schema(Door().knock))


@pytest.mark.parametrize(
    "signature, doc, message",
    [
        ("a: int", "", "no docstring"),
        ("a", "F.\nArgs:\n a: A.", "`a` has no type hint"),
        ("a: int, b: int", "F.\nArgs:\n a: A.", "`b` is not described"),
        ("a: range", "F.\nArgs:\n a: A.", "JSON has no form for the type <class 'range'>"),
        ("a: 'Missing'", "F.\nArgs:\n a: A.", "type hints cannot be read"),
        ("*a: int", "F.\nArgs:\n a: A.", "cannot be passed by name"),
        ("a: str", "F.\nArgs:\n a: A. (choices: x, y)", "is not JSON"),
    ],
)
def test_what_the_model_could_not_use_is_refused(signature, doc, message):
    scope = {}
    exec(f"def f({signature}): {doc!r}", scope)
    with pytest.raises(UsageError, match=f"the tool f: .*{message}"):
        tool_schema(scope["f"])
