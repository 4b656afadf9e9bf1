"""One response out of several generations, for a rollout with a tool or a user in between."""

from dataclasses import dataclass, field
from typing import Self

from generate import Response
from infra.text.calls import Message
from model import Output

ENDINGS = ("done", "max_turns", "cut_off", "no_room", "timed_out", "failed")


@dataclass
class Transcript:
    """What has happened in an episode."""

    prompt: list[Message]  # with what the environment's `reset` has returned
    messages: list[Message] = field(default_factory=list)  # the turns after it
    ending: str = ""  # one of ENDINGS
    turn_rewards: list[tuple[int, float]] = field(default_factory=list)  # at that sampled token
    rewards: dict[str, float | None] = field(default_factory=dict)  # `get_reward`'s, by its class
    calls: list[tuple[str, bool]] = field(default_factory=list)  # each tool, and if it failed
    malformed_calls: int = 0
    seconds: float = 0.0  # spent waiting for tools and replies
    place: tuple[int, int] = (0, 0)  # the rank that ran it, and its seat there

    @property
    def chat(self) -> list[Message]:
        return self.prompt + self.messages


@dataclass(frozen=True)
class Episode(Response):
    """A response of one or more turns."""

    transcript: Transcript = field(kw_only=True)

    @classmethod
    def of(cls, response: Response, transcript: Transcript) -> Self:
        return cls(**vars(response), transcript=transcript)


def join(first: Response, second: Response, max_new_tokens: int) -> Response:
    """The response to `first.prompt` that holds both, cut off at `max_new_tokens`.

    `second.prompt` is `first`'s prompt and response, and then any inserted tokens. Those are
    context only: they get no loss, and do not count in `length`. The result can be joined again.
    """
    before = first.prompt + first.response
    if second.prompt[: len(before)] != before:
        raise ValueError("the second prompt must begin with the first's prompt and response ids")
    inserted = second.prompt[len(before) :]
    tokens = first.response + inserted + second.response
    trained = (_trained(first) + [False] * len(inserted) + _trained(second))[:max_new_tokens]
    output = Output.cat([first.output, second.output])
    return Response(
        first.prompt,
        tokens[:max_new_tokens],
        trained,
        output=Output(*(x[: sum(trained)] for x in output)),
        stopped=second.stopped and len(tokens) <= max_new_tokens,
    )


def _trained(response: Response) -> list[bool]:
    return [True] * len(response.response) if response.trained is None else response.trained
