"""Runs a step's plan on a backend: the forward pass, sampling, adapters, grammars and the vision encoder."""
