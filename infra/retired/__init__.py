"""What only programs written against an earlier release still call. `infra/moved.py` serves it."""
