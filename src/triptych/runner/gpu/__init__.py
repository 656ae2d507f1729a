"""The fused forward step, and the CUDA graphs that replay it."""
