"""Fixed pools of tensor rows, shared by the engine and the transfers."""
