"""Reads rows from each input format."""
