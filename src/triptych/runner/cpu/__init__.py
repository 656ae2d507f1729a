"""Kernels in C for float32 on a CPU, built when a worker starts."""
