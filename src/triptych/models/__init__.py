"""Opens a checkpoint, and loads the part of it that a worker needs."""
