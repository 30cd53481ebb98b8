"""Communication between the engine and the worker."""
