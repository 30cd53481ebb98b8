"""Sizes a model, and loads this process's part of it onto a backend."""
