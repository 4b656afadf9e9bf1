"""Prompts and responses -> token ids, and which of them are trained.

A prompt and its response are tokenised as one text, since tokens can merge across the join. What
is trained is first found as characters of that text, then as the tokens that touch them.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import itemgetter
from os.path import commonprefix
from typing import Any

from data import Sample
from infra.errors import UsageError
from infra.text.chat import Message
from infra.text.tokenizer import Tokenizer
from infra.text.tokenizer_backends import Span

Text = str | list[Message]
Tools = list[Any] | None
Extras = dict[str, Any] | None

_CUT_HERE = "CUT7HERE"  # no template treats it specially
_LONGEST_WAIT = 8  # tokens that may pass before bytes complete a character


def encode_prompt(
    tokenizer: Tokenizer, prompt: Text, tools: Tools = None, extras: Extras = None
) -> list[int]:
    """The ids to sample from. A chat that ends on an assistant's message is continued."""
    if isinstance(prompt, str) and tokenizer.chat_mode != "always":
        ids = tokenizer.encode(prompt)
    else:
        chat = _Chat(tokenizer, prompt, tools, extras)
        if not chat.prompt:
            raise UsageError("the prompt is empty; give it some text, or remove the row")
        ids = tokenizer.encode(chat.opening(), add_special=not tokenizer.has_template)
    if not ids:
        raise UsageError("the prompt has no tokens; give it some text, or remove the row")
    return ids


def encode_responses(
    tokenizer: Tokenizer,
    prompt: Text,
    responses: list[Text],
    add_eos: bool = True,
    tools: Tools = None,
    extras: Extras = None,
) -> list[Sample]:
    """One sample per response, all with the same non-empty prompt."""
    return _split(tokenizer, _encode(tokenizer, prompt, responses, add_eos, tools, extras))


def encode_steps(
    tokenizer: Tokenizer,
    prompt: Text,
    steps: list[str],
    separator: str = "\n\n",
    add_eos: bool = True,
) -> tuple[Sample, list[int]]:
    """A response made of steps, and the number of its tokens up to each step's end."""
    if not steps:
        raise UsageError("there are no steps; give at least one, or remove the row")
    # A word-level tokenizer has no token for a space, but needs one between two words.
    gap = "" if tokenizer.encode(" ", add_special=False) else " "
    response, cuts = "", []
    for step in steps[:-1]:
        closed = step if step.endswith(separator) else step + separator
        # The first separator that reaches the step's end: the one that `step_ends` would see.
        at = closed.index(separator, max(0, len(step) - len(separator)))
        cuts.append(len(response) + at + len(separator))
        response += closed + gap
    response += steps[-1]

    [whole] = _encode(tokenizer, prompt, [response], add_eos, None, None)
    [sample] = _split(tokenizer, [whole])
    # A template may trim the response, so it is found by what lies before its last cut.
    body = response[: max(cuts, default=0)].strip()
    at = whole.text.find(body, whole.start)
    if at < 0:
        raise _rewrites("the steps")
    shift = at - response.index(body)
    skipped = len(whole.ids) - len(sample.response)
    ends = [_tokens_begun(whole.spans, shift + cut) - skipped for cut in cuts]
    ends.append(len(sample.response))
    for number, (before, end) in enumerate(zip([0, *ends], ends, strict=False), start=1):
        if end <= before:
            raise UsageError(f"step {number} has no token of its own; remove it and its label")
    return sample, ends


def step_ends(tokenizer: Tokenizer, response_ids: list[int], separator: str = "\n\n") -> list[int]:
    """The number of sampled tokens up to each step's end, found from their decoded text."""
    if not response_ids:
        return []
    text, lengths = _decode_by_token(tokenizer, response_ids)
    matches = re.finditer(re.escape(separator), text) if separator else ()
    ends = sorted({bisect_left(lengths, match.end()) + 1 for match in matches})
    if ends:  # blank space and the end token after the last separator are not a step
        rest = [id_ for id_ in response_ids[ends[-1] :] if id_ not in tokenizer.end_ids]
        if not tokenizer.decode(rest, skip_special=False).strip():
            ends.pop()
    return [*ends, len(response_ids)]


@dataclass(frozen=True)
class _Whole:
    """A prompt and one response as one text."""

    text: str
    start: int  # the character at which the first trained turn starts
    ids: list[int]
    spans: list[Span]  # per id, but for an end token added last
    turns: list[Span]  # the trained ranges of `ids`


def _encode(
    tokenizer: Tokenizer,
    prompt: Text,
    responses: list[Text],
    add_eos: bool,
    tools: Tools,
    extras: Extras,
) -> list[_Whole]:
    # Text with no prompt is a document, not an answer, so even `always` leaves it plain.
    plain = isinstance(prompt, str) and not (prompt and tokenizer.chat_mode == "always")
    chat, wholes = None, []
    for response in responses:
        if plain and isinstance(prompt, str) and isinstance(response, str):
            text = prompt + (_with_one_end(tokenizer, response) if add_eos else response)
            turns, add_special = [(len(prompt), len(text))], True
        else:
            chat = chat or _Chat(tokenizer, prompt, tools, extras)
            text, turns = chat.with_response(response, add_eos)
            add_special = not tokenizer.has_template  # a template writes its own BOS
        ids, spans = tokenizer.encode_spans(text, add_special)
        ranges = [(_tokens_done(spans, a), _tokens_begun(spans, b)) for a, b in turns]
        ended = len(ids) > ranges[-1][0] and ids[-1] in tokenizer.end_ids
        if add_eos and not (ended or ids[ranges[-1][0] :][-1:] == [tokenizer.eos_id]):
            ids.append(tokenizer.eos_id)
        ranges[-1] = (ranges[-1][0], len(ids))
        wholes.append(_Whole(text, turns[0][0], ids, spans, ranges))
    return wholes


def _split(tokenizer: Tokenizer, wholes: list[_Whole]) -> list[Sample]:
    """Cut every text at the same token: the last place before any of them is trained or differs."""
    if not wholes:
        return []
    cut = min(whole.turns[0][0] for whole in wholes)
    if cut == 0 and all(len(whole.ids) > 1 for whole in wholes):
        cut = 1  # nothing predicts a first token, so it may stand as the prompt
    prompt = wholes[0].ids[:cut]
    for whole in wholes[1:]:
        while whole.ids[: len(prompt)] != prompt:
            prompt.pop()

    # What one response takes from the prompt's end, all take: a pair must score the same text.
    same_opening = len({whole.text[: whole.start] for whole in wholes}) == 1
    samples = []
    for whole in wholes:
        trained = [False] * len(whole.ids)
        (first, end), *later = whole.turns
        for start, stop in [(len(prompt) if same_opening else first, end), *later]:
            trained[start:stop] = [True] * (stop - start)
        response, trained = whole.ids[len(prompt) :], trained[len(prompt) :]
        if not any(trained):
            raise UsageError("a response has no tokens; give it some text, or remove the row")
        samples.append(
            Sample(prompt or [tokenizer.eos_id], response, None if all(trained) else trained)
        )
    return samples


class _Chat:
    """One prompt's messages, and where the template puts the assistant's turns after them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Text, tools: Tools, extras: Extras) -> None:
        self.tokenizer, self.tools, self.extras = tokenizer, tools, extras or {}
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt else []
        self.prompt = prompt
        self.continued = bool(prompt) and prompt[-1]["role"] == "assistant"
        self._opening: str | None = None
        for key in ("self", "messages", "tools", "add_generation_prompt"):
            if key in self.extras:
                raise UsageError(f"{key!r} cannot be set as a template variable; remove it")

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        return self.tokenizer.render(messages, add_generation_prompt, self.tools, **self.extras)

    def _extended(self, more: str) -> list[Message]:
        *earlier, last = self.prompt
        return [*earlier, {**last, "content": (last.get("content") or "") + more}]

    def opening(self) -> str:
        """The text after which the model writes."""
        if self._opening is None and self.continued:
            text, found, after = self._render(self._extended(_CUT_HERE + " "), False).rpartition(
                _CUT_HERE
            )
            if not found:
                raise _rewrites("the assistant's message that is to be continued")
            self._opening = text if after.startswith(" ") else text.rstrip()  # it trims messages
        elif self._opening is None:
            self._opening = self._render(self.prompt, True)
        return self._opening

    def with_response(self, response: Text, add_eos: bool) -> tuple[str, list[Span]]:
        """The chat's text up to its last end token, and the response's assistant turns in it."""
        if not isinstance(response, str):
            messages, first = [*self.prompt, *response], len(self.prompt)
        else:
            response = _without_ends(self.tokenizer, response)
            reply = {"role": "assistant", "content": response}
            messages = self._extended(response) if self.continued else [*self.prompt, reply]
            first = len(messages) - 1
        replies = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        if not replies:
            raise UsageError("a response has no assistant message to train on; add one")
        text = self._render(messages[: replies[-1] + 1], False)

        turns: list[Span] = []
        for i in replies:
            opens = i == len(self.prompt) - self.continued
            before = self.opening() if opens else self._render(messages[:i], True)
            start = len(before) if text.startswith(before) else len(commonprefix([before, text]))
            if before[start:].strip() or (turns and start < turns[-1][1]):
                raise _rewrites(f"what comes before message {i + 1}")
            if i != replies[-1]:
                turns.append((start, self._earlier_end(text, start, messages[: i + 1])))
            elif end_token := self._end_token(text, start, messages[i]):
                turns.append((start, end_token.end() if add_eos else end_token.start()))
            else:
                turns.append((start, max(start, len(text.rstrip()))))
        return text[: turns[-1][1]], turns

    def _end_token(self, text: str, start: int, message: Message) -> re.Match[str] | None:
        """The end token that closes `message`, which begins at `start` and may quote others."""
        found = list(self.tokenizer.end_pattern.finditer(text, start))
        quoted = len(self.tokenizer.end_pattern.findall(str(list(message.values()))))
        return found[quoted] if quoted < len(found) else None

    def _earlier_end(self, text: str, start: int, messages: list[Message]) -> int:
        """Where in `text` the last of `messages` ends, though more turns follow it there."""
        alone = self._render(messages, False)
        end_token = self._end_token(alone, start, messages[-1])
        for closed in [alone[: end_token.end()]] if end_token else [alone, alone.rstrip()]:
            if text.startswith(closed):
                return len(closed)
        # The template writes a past turn differently, as Qwen3 drops its reasoning. The turn
        # still runs to the next end token, unless it quotes some, which may have been dropped.
        if end_token and not self.tokenizer.end_pattern.search(alone, start, end_token.start()):
            end_token = self.tokenizer.end_pattern.search(text, start)
            if end_token:
                return end_token.end()
        raise _rewrites(f"message {len(messages)}")


def _rewrites(what: str) -> UsageError:
    return UsageError(
        f"the chat template rewrites {what}, so the trained tokens cannot be found; "
        "give a template that only appends with --chat-template FILE"
    )


def _without_ends(tokenizer: Tokenizer, text: str) -> str:
    """`text` without the end tokens that it already finishes with."""
    for match in reversed(list(tokenizer.end_pattern.finditer(text))):
        if text[match.end() :].strip():
            break
        text = text[: match.start()]
    return text


def _with_one_end(tokenizer: Tokenizer, text: str) -> str:
    """`text` with only the first of the end tokens that it finishes with."""
    match = tokenizer.end_pattern.search(text, len(_without_ends(tokenizer, text)))
    return text[: match.end()] if match else text


def _tokens_done(spans: list[Span], position: int) -> int:
    """How many tokens lie wholly before a character position."""
    return bisect_right(spans, position, key=itemgetter(1))


def _tokens_begun(spans: list[Span], position: int) -> int:
    """How many tokens start before a character position."""
    return bisect_left(spans, position, key=itemgetter(0))


def _decode_by_token(tokenizer: Tokenizer, ids: list[int]) -> tuple[str, list[int]]:
    """The text of `ids`, and its length after each of them, in linear time.

    A token's text depends on its neighbours (a leading space, half a character), so each is
    decoded behind the one before it.
    """
    pieces, lengths = [], []
    context = done = length = 0
    for end in range(1, len(ids) + 1):
        known = tokenizer.decode(ids[context:done], skip_special=False)
        piece = tokenizer.decode(ids[context:end], skip_special=False)[len(known) :]
        if (piece and not piece.endswith("\ufffd")) or end - done >= _LONGEST_WAIT:
            pieces.append(piece)
            context, done, length = done, end, length + len(piece)
        lengths.append(length)
    return "".join(pieces), lengths
