"""The decode stage: a KV hand-off in, a stream of tokens out."""
