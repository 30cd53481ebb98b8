"""Resolves the engine's arguments into `Settings`: the model's files, its device and its sizes."""
