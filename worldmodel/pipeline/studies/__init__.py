"""Experiments over many seeds, against known truth. Each module's `run` is one study."""
