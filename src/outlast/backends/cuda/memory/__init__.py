"""GPU memory that outlives the worker."""
