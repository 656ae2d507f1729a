"""The readers of complex files, and the child processes that they run in."""
