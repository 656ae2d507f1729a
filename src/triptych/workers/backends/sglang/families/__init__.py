"""The models that we add to SGLang, which finds them by their `EntryClass`."""


def import_all() -> None:
    """SGLang would pass over one that fails to import, and take another in its place."""
    from triptych.workers.backends.sglang.families import gemma4, plain_decoder  # noqa: F401
