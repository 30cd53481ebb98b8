"""Embeddings, scores and classes: requests whose result is one vector."""
