"""The Files and Batches API."""
