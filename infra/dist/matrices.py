"""Which weights are the large matrices: those that products round, and that ranks shard."""

_ENDINGS = ("_proj.weight", "_proj.base.weight", "embed_tokens.weight", "lm_head.weight")
_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head")
_SPLIT_DIMS = dict.fromkeys(_BY_OUTPUT, 0) | {"o_proj": 1, "down_proj": 1}


def is_matrix(name: str) -> bool:
    """Not so norms, biases, the scalar head, adapters, or what a script has attached."""
    return name.endswith(_ENDINGS)


def split_dim(module: str) -> int | None:
    """Where --tp cuts the matrix of the module of this name: 0 by output, 1 by input, or not."""
    return _SPLIT_DIMS.get(module.rpartition(".")[2])
