"""Attention over the paged KV pool, in plain torch and in Triton."""
