"""Rewrites the JSON schemas that people write into what a grammar and a validator can enforce."""
