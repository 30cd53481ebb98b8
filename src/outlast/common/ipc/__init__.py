"""What passes between the engine and the worker."""
