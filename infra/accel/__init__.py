"""Speed and memory: precision, fast paths, offloading, int8, LoRA and Adam's state."""
