"""One response out of several generations, for a rollout with a tool or a user in between."""

from generate import Response
from model import Output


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
