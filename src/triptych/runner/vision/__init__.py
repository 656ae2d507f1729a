"""Runs the vision tower and projector, which turn pixels into embeddings."""
