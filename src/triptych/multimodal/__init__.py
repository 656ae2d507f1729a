"""A media item's way from a request to its embeddings. Each modality has one file here."""
