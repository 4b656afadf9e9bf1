"""A model's tokenizer, chat template and end tokens, to and from Hugging Face files."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from infra.errors import UsageError
from infra.storage.charsets import text_chunks
from infra.storage.model_files import ModelFiles
from infra.text.chat import ChatTemplate, Message
from infra.text.tokenizer_backends import JsonBackend, SentencePieceBackend, Span, named_tokens

_JSON, _SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_FILES = (_JSON, _SENTENCEPIECE, _CONFIG, _SPECIAL, _ADDED, _TEMPLATE)
_MODES = ("auto", "always", "none")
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
    ) -> None:
        self.name, self.chat_mode, self.system_prompt = name, chat_mode, system_prompt
        self._files, self._config, self._backend, self._template = files, config, backend, template
        self._named = named_tokens(backend.defaults | config)
        self._vocab = backend.vocab
        self._tokens = {id_: token for token, id_ in self._vocab.items()}
        self._special_ids = {self._vocab[token] for token in backend.special}
        self.has_template, self.model_eos = template is not None, model_eos
        self.bos_id = backend.bos_id  # None unless the model wants one before every text
        self.vocab_size = max(self._tokens) + 1

        for id_ in stop_ids:
            if id_ not in self._tokens:
                raise UsageError(
                    f"--stop-ids {id_} is not a token of {name}; "
                    f"use ids from 0 to {self.vocab_size - 1}"
                )
        eos, turn_end = self._vocab.get(self._named.get("eos_token", "")), self._turn_end()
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
        if self._template is not None:
            fixed = {"add_generation_prompt": add_generation_prompt, "tools": tools}
            variables = {"documents": None, **self._named, **extras, **fixed}
            return self._template.render(messages, variables)
        if self.chat_mode != "none":
            raise _no_template(self.name)
        end = self._tokens[self.eos_id] if self.eos_id in self.end_ids else ""
        return "".join(
            (m.get("content") or "") + end * (m["role"] == "assistant") for m in messages
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with everything that changes the ids of a row."""
        template = self._template
        clock = template.now if template and "strftime_now" in template.source else None
        settings = [
            self._config,
            self._backend.variant,
            [template.source, clock and str(clock.date()), self._probe] if template else None,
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
        printed = self._template is not None and "eos_token" in self._template.source
        if self.eos_id in self._special_ids and not printed:
            wanted["eos_token"] = self._tokens[self.eos_id]
        changed = {key: token for key, token in wanted.items() if token != self._named.get(key)}

        files = dict(self._files)
        config = json.loads(files.get(_CONFIG, "{}"))
        missing = {k: v for k, v in self._backend.defaults.items() if k not in self._config}
        updates = missing | changed
        trim = distinct_pad and self._probe != self._probe.rstrip()
        if self._template and (trim or self._template.origin != self.name):
            source = self._template.trimmed_source() if trim else self._template.source
            files[_TEMPLATE] = source.encode()
            if "chat_template" in config:
                updates["chat_template"] = source
        if updates:
            files[_CONFIG] = _dump(config | updates)
        if changed and _SPECIAL in files:
            files[_SPECIAL] = _dump(json.loads(files[_SPECIAL]) | changed)

        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for filename in _FILES:
            if filename in files:
                (folder / filename).write_bytes(files[filename])
            else:  # one left by another tokenizer would override ours
                (folder / filename).unlink(missing_ok=True)
        return None if pad is None else self._vocab.get(pad, self.vocab_size)

    @functools.cached_property
    def _probe(self) -> str:
        """A short chat as the template writes it, or "" if it will not."""
        try:
            return self.render(_PROBE, False) if self._template else ""
        except UsageError:
            return ""

    def _turn_end(self) -> int | None:
        """The special token, if any, with which the template closes an assistant's turn."""
        _, answer, after = self._probe.rpartition(_PROBE[-1]["content"])
        match = _any_of(self._backend.special).match(after.lstrip()) if answer else None
        return self._vocab[match.group()] if match else None

    def _distinct_pad(self) -> str:
        """A token that no text ends with: a spare special one if possible, else a new one."""
        source = (self._template.source if self._template else "") + self._probe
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
) -> Tokenizer:
    """Load from a folder, hub id or URL, or from a tokenizer.json or tokenizer.model itself.

    `chat_template` is auto, always, none or a file. `model` (default: `name`) has the config.json
    and generation_config.json that list more end tokens. `now` is the date that templates print.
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

    template = _choose_template(name, chat_template, files, config, now or datetime.now())
    mode = chat_template if chat_template in _MODES else "auto"
    return Tokenizer(
        name, files, config, backend, template, mode, system_prompt, model_eos, stop_ids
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


def _choose_template(
    name: str, choice: str, files: dict[str, bytes], config: dict[str, Any], now: datetime
) -> ChatTemplate | None:
    if choice == "none":
        return None
    if choice in _MODES:
        text = _own_template(name, files, config)
        if not text and choice == "always":
            raise _no_template(name)
        return ChatTemplate(text, name, now) if text else None
    try:
        with Path(choice).expanduser().open("rb") as file:
            text = "".join(text_chunks(f"--chat-template {choice}", file))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--chat-template {choice} cannot be read ({error}); "
            "use auto, always, none or the path of a Jinja file"
        ) from error
    template = ChatTemplate(text, choice, now)
    template.check()
    return template


def _own_template(name: str, files: dict[str, bytes], config: dict[str, Any]) -> str:
    try:
        text = files[_TEMPLATE].decode() if _TEMPLATE in files else config.get("chat_template")
        if text is None or isinstance(text, str):
            return text or ""
        return {entry["name"]: entry["template"] for entry in text}.get("default", "")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"the chat template of {name} is neither UTF-8 text nor a list of named templates; "
            "correct it, or give another with --chat-template FILE"
        ) from error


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
