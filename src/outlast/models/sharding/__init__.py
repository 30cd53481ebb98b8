"""Tensor parallelism's view of a model: the smaller model that each rank runs, and how its weights are read."""
