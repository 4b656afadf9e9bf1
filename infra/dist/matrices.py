"""Which weights are the large matrices: those that products round, and that ranks shard."""

from collections.abc import Callable

_ENDINGS = ("_proj.weight", "_proj.base.weight", "embed_tokens.weight", "lm_head.weight")
_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head")
_SPLIT_DIMS = dict.fromkeys(_BY_OUTPUT, 0) | {"o_proj": 1, "down_proj": 1}


def is_matrix(name: str) -> bool:
    """Not so norms, biases, the scalar head, adapters, or what a script has attached."""
    return name.endswith(_ENDINGS)


def matrix_test(model: object) -> Callable[[str], bool]:
    """`is_matrix`, unless the model has other names than model.py's, and so its own."""
    return getattr(model, "is_matrix", is_matrix)


def split_dim(module: str) -> int | None:
    """Where --tp cuts the matrix of the module of this name: 0 by output, 1 by input, or not."""
    return _SPLIT_DIMS.get(module.rpartition(".")[2])
