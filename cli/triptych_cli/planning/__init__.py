"""Measures a running stack, and sizes a fleet from that."""
