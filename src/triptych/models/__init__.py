"""Opens a checkpoint, and loads the half of it that a worker needs."""
