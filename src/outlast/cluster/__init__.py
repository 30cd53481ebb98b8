"""Replicas on a Ray cluster. Ray is imported late, since it reads its environment once."""
