"""The changes that we make to SGLang's hand-off, inside its scheduler's process."""
