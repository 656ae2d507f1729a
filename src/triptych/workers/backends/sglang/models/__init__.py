"""The models that we add to SGLang, which finds them by their `EntryClass`."""
