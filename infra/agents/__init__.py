"""Tools and environments: loading them, running them beside the generator, and their record."""
