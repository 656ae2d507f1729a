"""Says which requests may share cached work. Every cache key and KV ticket begins from here."""

from triptych import v1 as pb


def kv_scope(prompt: pb.Prompt) -> bytes:
    return _scope(prompt.cache_salt, prompt.caller, prompt.adapter.digest)


def embedding_scope(request: pb.Prompt | pb.EncodeRequest) -> bytes:
    """Adapters that leave the tower and the projector alone have the base model's."""
    return _scope(request.cache_salt, request.caller, request.adapter.encoder_digest)


def _scope(salt: str, caller: str, adapter_digest: str) -> bytes:
    """Users' stores hold keys that were made from this, so no value may change."""
    if not (caller or adapter_digest):
        return salt.encode()
    # No UTF-8 holds this byte, so no salt can pass for a caller or an adapter.
    return b"\xff" + b"\xff".join(each.encode() for each in (salt, caller, adapter_digest))
