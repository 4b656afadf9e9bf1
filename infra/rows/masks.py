"""Which of a response's messages are trained, in the spellings of other trainers."""

from typing import Any

from infra.errors import UsageError

_WEIGHTS = (
    *("weight", "loss_weight"),  # OpenAI; LLaMA-Factory
    *("loss", "loss_scale"),  # ms-swift
    *("train", "training", "trainable"),  # axolotl
    *("loss_mask", "step_loss_mask"),  # slime
)
_WORDS = {"true": 1, "false": 0}
_UNREADABLE = {
    "mask": "says neither way which value trains; call it `loss_mask` (1 trains) or `masked`",
    "train_detail": "trains pieces of it, which is not supported; use `train` for all of it",
    "training_detail": "trains pieces of it, which is not supported; use `train` for all of it",
}


def flags(fields: dict[str, Any]) -> list[Any]:
    """What a message, or a part of one, says of its weight in the loss."""
    given = [fields[key] for key in _WEIGHTS if key in fields]
    weights = [
        _number(x) for value in given for x in (value if isinstance(value, list) else [value])
    ]
    if "masked" in fields:  # torchtune's is the other way round
        weights.append(int(not _number(fields["masked"])))
    return weights


def with_train_key(message: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A response's message with `train: False` if it is a masked reply, and no other mask."""
    weights = flags(message)
    rest = {key: value for key, value in message.items() if key not in (*_WEIGHTS, "masked")}
    if message["role"] != "assistant":
        if any(weights):
            notes.append("trained on their replies alone, though other messages have a weight")
        return rest
    for key in filter(message.__contains__, _UNREADABLE):
        raise UsageError(f"a reply's `{key}` {_UNREADABLE[key]}")
    for weight in weights:
        if not isinstance(weight, int | float) or not weight >= 0:
            raise UsageError(f"a reply has the mask or weight {weight!r:.40}; use 0 or 1")
    if isinstance(pieces := message.get("loss_mask"), list) and 0 in pieces and any(pieces):
        raise UsageError("a reply is masked only in part, which is not supported; mask all or none")
    if 0 in weights:
        return {**rest, "train": False}
    if set(weights) - {1}:
        notes.append("trained with weight 1 on replies that ask for another")
    return rest


def _number(value: Any) -> Any:
    try:
        return float(_WORDS.get(value.strip().lower(), value)) if isinstance(value, str) else value
    except ValueError:
        return value
