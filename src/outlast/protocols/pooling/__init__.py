"""vLLM's routes for embeddings, classes and scores."""
