"""OpenAI's embeddings, Cohere's rerank and vLLM's score."""
