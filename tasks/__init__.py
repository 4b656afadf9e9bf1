"""Built-in tasks. Each file is also a template for your own: see docs/tasks.md."""
