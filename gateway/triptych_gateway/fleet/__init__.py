"""Finds the workers, follows their health, and knows which of them can work together."""
