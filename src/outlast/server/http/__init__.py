"""Middleware, error responses and event streams."""
