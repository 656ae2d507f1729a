"""Turns the workers' tokens into the text that a client reads."""
