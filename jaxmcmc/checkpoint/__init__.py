"""Save a run to a directory, resume it, and load it without its model. See docs/checkpoints.md."""
