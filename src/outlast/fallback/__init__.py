"""Runs a model that has no family on transformers' model code, with Outlast's paged attention."""
