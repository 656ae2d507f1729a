"""The encoder stage: images in, tickets for embeddings out."""
