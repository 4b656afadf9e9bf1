"""A model's chat templates by name, from and to its files, and the variables that flags give."""

import json
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from infra.errors import UsageError, require
from infra.storage.charsets import text_chunks
from infra.text.chat import ChatTemplate

TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
MODES = ("auto", "always", "none")
CHATML_TOOLS = "chatml-tools"


def choose_templates(
    name: str, choice: str, files: dict[str, bytes], config: dict[str, Any], now: datetime
) -> dict[str, ChatTemplate]:
    """Those that `--chat-template choice` leaves. A file serves chats with tools as well."""
    if choice == "none":
        return {}
    try:
        own = {key: ChatTemplate(text, name, now) for key, text in _own(files, config).items()}
    except (ValueError, KeyError, TypeError) as error:
        if choice in MODES:
            raise UsageError(
                f"the chat template of {name} is neither UTF-8 text nor a list of named templates; "
                "correct it, or give another with --chat-template FILE"
            ) from error
        own = {}
    if choice in MODES:
        return own
    if choice == CHATML_TOOLS and not Path(choice).is_file():
        return _with_tools(own, name, now)
    try:
        with Path(choice).expanduser().open("rb") as file:
            text = "".join(text_chunks(f"--chat-template {choice}", file))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--chat-template {choice} cannot be read ({error}); "
            f"use auto, always, none, {CHATML_TOOLS} or the path of a Jinja file"
        ) from error
    own.pop("tool_use", None)
    own["default"] = ChatTemplate(text, choice, now)
    own["default"].check()
    return own


def _with_tools(own: dict[str, ChatTemplate], name: str, now: datetime) -> dict[str, ChatTemplate]:
    """A model that can show tools keeps its own way, and one that cannot gets ours beside it."""
    if any(template.reads("tools") for template in own.values()):
        return own
    require(
        any("<|im_start|>" in template.source for template in own.values()),
        f"--chat-template {CHATML_TOOLS} is for models whose turns open with <|im_start|>, and "
        f"those of {name} do not; give a template with tools as --chat-template FILE",
    )
    source = Path(__file__).with_name("chatml_tools.jinja").read_text(encoding="utf-8")
    return own | {"tool_use": ChatTemplate(source, CHATML_TOOLS, now)}


def _own(files: dict[str, bytes], config: dict[str, Any]) -> dict[str, str]:
    """As in transformers, chat_template.jinja hides all of the config's."""
    listed = "" if TEMPLATE in files else config.get("chat_template") or ""
    if isinstance(listed, str):
        found = {"default": listed}
    else:
        found = {entry["name"]: entry["template"] for entry in listed}
    for path in filter(lambda path: path.endswith(".jinja"), files):
        found["default" if path == TEMPLATE else Path(path).stem] = files[path].decode()
    return {key: text for key, text in found.items() if text}


def put_templates(
    sources: dict[str, str], files: dict[str, bytes], config: dict[str, Any]
) -> dict[str, Any]:
    """Replace the templates in `files`, and return what has to change in `config`."""
    old = [path for path in files if path.endswith(".jinja")]
    for path in old:
        del files[path]
    if len(sources) > 1 and not old:  # they came as a list, and their names may be no file names
        return {"chat_template": [{"name": k, "template": text} for k, text in sources.items()]}
    for key, text in sources.items():
        files[TEMPLATE if key == "default" else f"{MORE_TEMPLATES}/{key}.jinja"] = text.encode()
    return {"chat_template": sources.get("default")} if "chat_template" in config else {}


def parse_variables(entries: Iterable[str]) -> dict[str, Any]:
    """--chat-template-kwargs. A value is JSON where it can be, and else text."""
    variables: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = entry.partition("=")
        if not equals or not key.isidentifier() or key in variables:
            raise UsageError(
                f"--chat-template-kwargs {entry}: set each variable once, as in "
                "enable_thinking=false"
            )
        try:
            variables[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            variables[key] = text
    check_variables(variables)
    return variables


def check_variables(variables: Iterable[str]) -> None:
    for key in ("self", "messages", "tools", "add_generation_prompt"):
        if key in variables:
            raise UsageError(f"{key!r} cannot be set as a template variable; remove it")
