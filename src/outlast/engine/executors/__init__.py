"""Executors, which compute the engine's sequences, and the supervision of worker processes."""
