"""Plumbing that a reader of an algorithm may skip: one job per file, and no algorithm.

Scripts start from the modules here. Each package imports only from those after it: record, agents,
scoring, hf, accel, dist, rows, text, storage. `errors` and `flags` come last of all.
"""

import functools
import sys

from infra.moved import OldPaths, find_name

sys.meta_path.insert(0, OldPaths())  # first, or a file left by an older copy would win
__getattr__ = functools.partial(find_name, __name__)
