"""Continuous batching over a paged KV pool. Prefill and decode run the same engine."""
