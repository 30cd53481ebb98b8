"""Keeps every open request in a journal, and has an executor compute its sequences."""
