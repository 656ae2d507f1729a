"""Checkpoints and model families. No other package knows a family's name."""
