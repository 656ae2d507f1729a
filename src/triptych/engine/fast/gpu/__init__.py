"""Fused layers, a paged attention kernel and CUDA graphs."""
