"""Chat templates: Jinja from a model's files, run in a sandbox as transformers runs it."""

import functools
import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from infra.errors import UsageError
from infra.text.calls import CallForm, Message, with_ids

_CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"k": "V7"}}}
_CALL_PROBE: list[Message] = [
    {"role": "user", "content": "Question"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
]


class JsonText(str):
    """A tool's structured result. A template may print it or ask `tojson`: both give it once."""


class ChatTemplate:
    """Messages -> text. `origin` names the template in errors; `now` is its fixed clock."""

    def __init__(self, source: str, origin: str, now: datetime) -> None:
        self.source, self.origin, self.now = source, origin, now
        self._call_form: CallForm | None = None
        self.refuses_system = False  # known once it has met a system message
        self._reads_thinking = "reasoning_content" not in source and bool(
            re.search(r"""\.thinking\b|["']thinking["']""", source)
        )

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled on first use, so that a broken template does not stop work on plain text."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=self.now.strftime,
            namespace=_Namespace,
            dict=lambda *args, **items: dict(*args, **items),  # the class has mutating methods
        )
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"the chat template of {self.origin} is not valid Jinja (line {error.lineno}: "
                f"{error.message}); correct it, or give another with --chat-template FILE"
            ) from error

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def check(self) -> None:
        """Raise now if the template does not compile."""
        _ = self._compiled

    def trimmed_source(self) -> str:
        """This template, but with no blank space after a finished chat."""
        body = self.source.removesuffix("\n")  # as Jinja does at a template's end
        return (
            f"{{% set whole_chat %}}\n{body}{{{{ '' }}}}{{% endset %}}"
            "{{ whole_chat if add_generation_prompt else whole_chat.rstrip() }}"
        )

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """As transformers renders them, once they are in a form that this template takes."""
        messages = list(map(self._fields, messages))
        if any("tool_calls" in message for message in messages):
            if self._call_form is None:
                self._call_form = self._find_call_form(variables)
            messages = list(map(self._call_form.apply, messages))
        try:
            return self._run(messages, variables)
        except UsageError:
            with suppress(UsageError):
                return self._run(with_ids(messages), variables)
            if [message["role"] for message in messages[:2]] == ["system", "user"]:
                with suppress(UsageError):
                    text = self._run(_without_system(messages), variables)
                    self.refuses_system = True
                    return text
            raise

    def _fields(self, message: Message) -> Message:
        # Templates ask `'tool_calls' in message`, and Parquet fills absent fields with null.
        fields = {k: v for k, v in message.items() if v not in (None, []) and k != "train"}
        if self._reads_thinking and "reasoning_content" in fields:
            fields.setdefault("thinking", fields["reasoning_content"])
        return fields

    def _find_call_form(self, variables: dict[str, Any]) -> CallForm:
        """The first in which a call's arguments come out, and not as a Python dict."""
        for form in (CallForm(text, null) for null in (False, True) for text in (False, True)):
            with suppress(UsageError):
                text = self._run(list(map(form.apply, _CALL_PROBE)), variables)
                if "V7" in text and "{'k': 'V7'}" not in text:
                    return form
        return CallForm()

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        template = self._compiled
        try:
            return template.render(variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail in any way
            raise UsageError(
                f"the chat template of {self.origin} fails on this chat "
                f"({type(error).__name__}: {error}); change the messages, or give another "
                "template with --chat-template FILE"
            ) from error


def _without_system(messages: list[Message]) -> list[Message]:
    """The system text opens the first user's turn, where Mistral's later templates put it."""
    system, first, *rest = messages
    text = "\n\n".join(filter(None, [system.get("content"), first.get("content")]))
    return [first | {"content": text}, *rest]


class _Generation(Extension):
    """Accepts `{% generation %}` blocks. Most templates lack them, so they decide nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


class _Namespace(Namespace):
    """Jinja's `namespace`, without the underscore names that Python itself would look up."""

    def __init__(self, /, *args: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    value = json.loads(value) if isinstance(value, JsonText) else value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
