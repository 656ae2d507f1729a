"""What makes transformers' layers fast on a GPU: kernels, compilation and graphs."""
