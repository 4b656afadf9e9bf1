"""A model's tokenizer, chat template and end tokens, to and from Hugging Face files."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from infra.errors import UsageError, notify
from infra.storage.model_files import ModelFiles
from infra.text.chat import ChatTemplate, Message
from infra.text.template_files import (
    MODES,
    MORE_TEMPLATES,
    TEMPLATE,
    choose_templates,
    put_templates,
)
from infra.text.tokenizer_backends import JsonBackend, SentencePieceBackend, Span, named_tokens

_JSON, _SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_FILES = (_JSON, _SENTENCEPIECE, _CONFIG, _SPECIAL, _ADDED, TEMPLATE)
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer."}]


class Tokenizer:
    """Text <-> ids, and messages -> text. `load_tokenizer` makes one."""

    def __init__(
        self,
        name: str,
        files: dict[str, bytes],
        config: dict[str, Any],
        backend: JsonBackend | SentencePieceBackend,
        template: ChatTemplate | None,
        chat_mode: str,
        system_prompt: str | None,
        model_eos: Sequence[int],
        stop_ids: Sequence[int],
        named_templates: dict[str, ChatTemplate] | None = None,  # such as "tool_use"
        variables: dict[str, Any] | None = None,  # for templates, under a row's own
    ) -> None:
        self.name, self.chat_mode, self.system_prompt = name, chat_mode, system_prompt
        self._files, self._config, self._backend = files, config, backend
        self._templates = (named_templates or {}) | ({"default": template} if template else {})
        self.variables = variables or {}
        self._named = named_tokens(backend.defaults | config)
        self._vocab = backend.vocab
        self._tokens = {id_: token for token, id_ in self._vocab.items()}
        self._special_ids = {self._vocab[token] for token in backend.special}
        self.has_template, self.model_eos = bool(self._templates), model_eos
        self.bos_id = backend.bos_id  # None unless the model wants one before every text
        self.vocab_size = max(self._tokens) + 1

        for id_ in stop_ids:
            if id_ not in self._tokens:
                raise UsageError(
                    f"--stop-ids {id_} is not a token of {name}; "
                    f"use ids from 0 to {self.vocab_size - 1}"
                )
        eos, closer = self._vocab.get(self._named.get("eos_token", "")), self._closer()
        turn_end = self._vocab[closer] if closer in backend.special else None
        found = [turn_end if chat_mode == "always" else None, eos, *model_eos, turn_end]
        own = [id_ for id_ in found if id_ is not None and id_ in self._tokens]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(stop_ids or own))
        if not self.stop_ids:
            raise UsageError(
                f"{name} has no end token; set eos_token in its {_CONFIG}, or give --stop-ids"
            )
        self.eos_id = own[0] if own and own[0] in self.stop_ids else self.stop_ids[0]
        # The special tokens that close a turn or a text, whether or not sampling stops at them.
        self.end_ids = frozenset({*own, *self.stop_ids} & self._special_ids)
        self.end_pattern = _any_of(self._tokens[id_] for id_ in self.end_ids)
        # What ends a turn in a template's text, where its marker may be no token of ours.
        self.closer_pattern = _any_of({*map(self._tokens.__getitem__, self.end_ids), closer} - {""})
        self.text_closes = bool(closer) and turn_end is None
        last = self.eos_id if turn_end is None else turn_end
        self.reply_end = self._tokens[last] if last in self.end_ids else ""  # for a turn left open
        # A word-level tokenizer's special tokens can be a task's own words.
        self.control_pattern = _any_of(token for token in backend.special if token[0] in "<[")
        if system_prompt and self.has_template:  # it can only stand in a chat
            self.chat_mode = "always"

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """With `add_special`, ids start with one BOS if the model wants it. EOS is never added."""
        return self.encode_spans(text, add_special)[0]

    def encode_spans(self, text: str, add_special: bool = True) -> tuple[list[int], list[Span]]:
        """`encode`, and the characters of `text` that each token covers."""
        try:
            ids, spans = self._backend.encode_spans(text)
        except Exception as error:  # the tokenizers library raises a bare Exception
            cause = "it is not valid Unicode" if re.search("[\ud800-\udfff]", text) else error
            raise UsageError(
                f"{self.name} cannot tokenise {text[:60]!a}: {cause}; correct the text"
            ) from error
        if add_special and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids], [(0, 0), *spans]
        return ids, spans

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        """Ids with no token are skipped: a model may have more logits than there are tokens."""
        hidden = self._special_ids if skip_special else ()
        kept = [id_ for id_ in map(int, ids) if id_ in self._tokens and id_ not in hidden]
        return self._backend.decode(kept)

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool,
        tools: list[Any] | None = None,
        **extras: Any,
    ) -> str:
        """The text of a chat; `extras` are template variables, such as `enable_thinking`."""
        if self.system_prompt is not None and all(m["role"] != "system" for m in messages):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if template := self.template(tools):
            absent = {"documents": None, "bos_token": "", "eos_token": ""}
            fixed = {"add_generation_prompt": add_generation_prompt, "tools": tools}
            return template.render(messages, absent | self._named | self.variables | extras | fixed)
        if self.chat_mode != "none":
            raise _no_template(self.name)
        return "".join(
            (m.get("content") or "") + self.reply_end * (m["role"] == "assistant") for m in messages
        )

    def template(self, tools: list[Any] | None = None) -> ChatTemplate | None:
        """The one that `render` takes for a chat with these tools, as transformers chooses."""
        wanted = tools is not None and "tool_use" in self._templates
        return self._templates.get("tool_use" if wanted else "default")

    @functools.cached_property
    def marker_ids(self) -> frozenset[int]:
        """The tokens with which templates mark turns and their parts, special or not."""
        markers = (t for t in self._backend.added if len(t) > 2 and t.lstrip()[:1] in ("<", "["))
        return frozenset(self._vocab[token] for token in markers)

    @functools.cached_property
    def longest_token(self) -> int:
        """No token covers more characters."""
        return max(map(len, self._vocab))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with everything that changes the ids of a row."""
        templates = {
            key: [template.source, "strftime_now" in template.source and str(template.now.date())]
            for key, template in self._templates.items()
        }
        settings = [
            self._config,
            self._backend.variant,
            [templates, self._probe, self.variables],
            [self.chat_mode, self.system_prompt, self.eos_id, sorted(self.end_ids)],
        ]
        vocabulary = self._files.get(_JSON) or self._files[_SENTENCEPIECE]
        digest = hashlib.sha256(vocabulary + json.dumps(settings, sort_keys=True).encode())
        return digest.hexdigest()

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether our ids mean the same in `other`, which may have more tokens."""
        return self._vocab.items() <= other._vocab.items()

    def save(self, folder: str | Path, distinct_pad: bool = False) -> int | None:
        """Write files that transformers loads, and return their pad id.

        transformers scores a sequence at its last token that is not padding, so a reward model
        needs a `distinct_pad`. If that has to be a new token, its id is `vocab_size`. For the same
        reason its template is made to stop at the end token, without ChatML's last line break.
        """
        pad = self._distinct_pad() if distinct_pad else self._named.get("pad_token")
        wanted = {"pad_token": pad}
        # Naming an ordinary token, or one that the template prints by name, would change ids.
        printed = any("eos_token" in template.source for template in self._templates.values())
        if self.eos_id in self._special_ids and not printed:
            wanted["eos_token"] = self._tokens[self.eos_id]
        changed = {key: token for key, token in wanted.items() if token != self._named.get(key)}

        files = dict(self._files)
        config = json.loads(files.get(_CONFIG, "{}"))
        missing = {k: v for k, v in self._backend.defaults.items() if k not in self._config}
        updates = missing | changed
        trim = distinct_pad and self._probe != self._probe.rstrip()
        if trim or any(template.origin != self.name for template in self._templates.values()):
            sources = {
                k: t.trimmed_source() if trim else t.source for k, t in self._templates.items()
            }
            updates |= put_templates(sources, files, config)
        if (wanted_config := _for_transformers_4(config | updates, _JSON in files)) != config:
            files[_CONFIG] = _dump(wanted_config)
        if changed and _SPECIAL in files:
            files[_SPECIAL] = _dump(json.loads(files[_SPECIAL]) | changed)

        folder = Path(folder)
        for stale in [
            *(folder / name for name in _FILES),
            *folder.glob(f"{MORE_TEMPLATES}/*.jinja"),
        ]:
            stale.unlink(missing_ok=True)  # one left by another tokenizer would override ours
        for filename, data in files.items():
            (folder / filename).parent.mkdir(parents=True, exist_ok=True)
            (folder / filename).write_bytes(data)
        return None if pad is None else self._vocab.get(pad, self.vocab_size)

    @functools.cached_property
    def _probe(self) -> str:
        """A short chat as the template writes it, or "" if it will not."""
        return self._try(_PROBE)

    def _try(self, messages: list[Message]) -> str:
        try:
            return self.render(messages, False) if self.has_template else ""
        except UsageError:
            return ""

    def _closer(self) -> str:
        """The marker, if any, with which the template closes an assistant's turn."""
        markers = re.compile(rf"\s*({_any_of(self._backend.special).pattern}|<[^<>\s]+>)")

        def after(text: str, message: Message) -> str:
            _, found, rest = text.rpartition(message["content"])
            return match[1] if found and (match := markers.match(rest)) else ""

        if closer := after(self._probe, _PROBE[1]):
            return closer
        # The last turn may be left open. What closes earlier ones of both roles is no header.
        longer = self._try([*_PROBE, {"role": "user", "content": "More"}])
        return closer if (closer := after(longer, _PROBE[1])) == after(longer, _PROBE[0]) else ""

    def _distinct_pad(self) -> str:
        """A token that no text ends with: a spare special one if possible, else a new one."""
        source = "".join(template.source for template in self._templates.values()) + self._probe
        taken = {
            token for key, token in self._named.items() if key not in ("pad_token", "unk_token")
        }
        taken |= {self._tokens[id_] for id_ in {*self.end_ids, *self.stop_ids}}
        if self.bos_id is not None:
            taken.add(self._tokens[self.bos_id])
        if "<0x00>" not in self._vocab:  # with no bytes to fall back on, text does produce <unk>
            taken.add(self._named.get("unk_token", "<unk>"))
        newest_first = sorted(self._backend.special, key=self._vocab.__getitem__, reverse=True)
        candidates = [
            self._named.get("pad_token"),
            *(token for token in newest_first if re.search("pad|reserved|unused", token, re.I)),
            *(token for token in newest_first if token.startswith("<")),  # not a task's own words
        ]
        for token in candidates:
            if token and token not in taken and token not in source:
                return token
        token = "<|pad|>"
        while token in self._vocab:
            token = f"<{token}>"
        return token


def load_tokenizer(
    name: str,
    chat_template: str = "auto",
    system_prompt: str | None = None,
    stop_ids: Sequence[int] = (),
    now: datetime | None = None,
    model: str | None = None,
    variables: dict[str, Any] | None = None,
) -> Tokenizer:
    """Load from a folder, hub id or URL, or from a tokenizer.json or tokenizer.model itself.

    `chat_template` is auto, always, none or a file. `model` (default: `name`) has the config.json
    and generation_config.json that list more end tokens. `now` is the date that templates print,
    and `variables` are what else they read, such as `enable_thinking`.
    """
    name = str(name)
    source, files = _read_files(name)
    config = _read_config(source)
    model_files = source if model is None else ModelFiles(model)
    model_configs = [
        model_files.read_json(filename) or {}
        for filename in ("config.json", "generation_config.json")
    ]
    model_eos: list[int] = []
    for model_config in model_configs:
        eos = model_config.get("eos_token_id")  # an id, a list of them, or null
        model_eos += [i for i in (eos if isinstance(eos, list) else [eos]) if isinstance(i, int)]

    backend: JsonBackend | SentencePieceBackend
    try:
        if _JSON in files:
            backend = JsonBackend(files[_JSON], config, model_configs[0].get("model_type"))
        else:
            backend = SentencePieceBackend(files[_SENTENCEPIECE], config)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise UsageError(
            f"{name}: its {_JSON if _JSON in files else _SENTENCEPIECE} or {_CONFIG} cannot be "
            f"read ({error}); give --tokenizer a complete {_JSON} or a sentencepiece model"
        ) from error

    named = choose_templates(name, chat_template, files, config, now or datetime.now())
    if not named and chat_template == "always":
        raise _no_template(name)
    for key in variables or ():
        if not any(template.reads(key) for template in named.values()):
            notify(f"--chat-template-kwargs {key} has no effect: the chat template never reads it.")
    mode = chat_template if chat_template in MODES else "auto"
    return Tokenizer(
        name,
        files,
        config,
        backend,
        None,
        mode,
        system_prompt,
        model_eos,
        stop_ids,
        named,
        variables,
    )


def _read_files(name: str) -> tuple[ModelFiles, dict[str, bytes]]:
    """The tokenizer's files by their standard names; held, since a checkpoint may be deleted."""
    places = {filename: filename for filename in _FILES}
    folder, path = name, Path(name).expanduser()
    is_url = "://" in name
    if path.is_file() or (path.suffix in (".json", ".model") and not path.is_dir()):
        if not is_url and not path.is_file():
            raise UsageError(f"{name}: no such tokenizer file; check the path")
        folder = name.rpartition("/")[0] if is_url else str(path.absolute().parent)
        del places[_JSON], places[_SENTENCEPIECE]
        places[_JSON if path.suffix == ".json" else _SENTENCEPIECE] = path.name
    source = ModelFiles(folder)
    more = [f"{MORE_TEMPLATES}/{file}" for file in source.names(MORE_TEMPLATES)]
    places |= {place: place for place in more if place.endswith(".jinja")}
    paths = {filename: source.find(place) for filename, place in places.items()}
    files = {filename: path.read_bytes() for filename, path in paths.items() if path}
    if _JSON not in files and _SENTENCEPIECE not in files:
        raise UsageError(
            f"{name} has neither {_JSON} nor {_SENTENCEPIECE}; name one with --tokenizer"
        )
    return source, files


def _read_config(source: ModelFiles) -> dict[str, Any]:
    """tokenizer_config.json, with what older models keep in two more files."""
    config = source.read_json(_CONFIG) or {}
    special = source.read_json(_SPECIAL) or {}
    if "added_tokens_decoder" in config:
        return special | config
    added = source.read_json(_ADDED) or {}
    decoder = {str(id_): {"content": token} for token, id_ in added.items()}
    return config | special | {"added_tokens_decoder": decoder}


def _for_transformers_4(config: dict[str, Any], has_json: bool) -> dict[str, Any]:
    """A tokenizer_config.json of transformers 5, in terms that 4 and 5 both read alike."""
    config = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):  # 4 takes only a dict there
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if has_json and ("backend" in config or config.get("tokenizer_class") == "TokenizersBackend"):
        # 5 has saved its rules in tokenizer.json. 4 lacks some classes, and others redo the rules.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return config


def _no_template(name: str) -> UsageError:
    return UsageError(
        f"{name} has no chat template; give one with --chat-template FILE, "
        "or join the messages' contents plainly with --chat-template none"
    )


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _dump(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode()
