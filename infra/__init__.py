"""Plumbing that a reader of an algorithm may skip: one job per file, and no algorithm."""
