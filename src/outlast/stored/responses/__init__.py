"""Stored responses, and those that run in the background."""
