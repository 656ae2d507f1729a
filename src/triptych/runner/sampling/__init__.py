"""Chooses each answer's next token from the logits."""
