"""Runs a service as a process, and a whole stack as a supervisor with its children."""
