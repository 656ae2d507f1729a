"""Turns what users send into upright RGB pictures."""
