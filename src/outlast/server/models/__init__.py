"""The models that a server has, and how they take turns in memory."""
