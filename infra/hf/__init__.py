"""Hugging Face's formats: configs and weights in, exports out."""
