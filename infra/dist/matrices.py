"""Which weights are the large matrices: those that products round, and that ranks shard."""

_ENDINGS = ("_proj.weight", "_proj.base.weight", "embed_tokens.weight", "lm_head.weight")


def is_matrix(name: str) -> bool:
    """Not so norms, biases, the scalar head, adapters, or what a script has attached."""
    return name.endswith(_ENDINGS)
