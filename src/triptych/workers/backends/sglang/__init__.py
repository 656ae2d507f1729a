"""The SGLang back end. It needs the `sglang` extra, in an environment of its own."""
