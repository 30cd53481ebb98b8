"""Fetches, decodes and preprocesses images."""
