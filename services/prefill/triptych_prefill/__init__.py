"""The prefill stage: a prompt in, the first token and a ticket for its KV out."""
