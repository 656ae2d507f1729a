"""Continuous batching over a paged KV pool: which sequence gets blocks, and which tokens run next.

It works on plain data and imports no torch. Prefill and decode run the same engine.
"""
