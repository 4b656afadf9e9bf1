"""Bytes, wherever they lie: files, URLs, the hub and atomic writes."""
