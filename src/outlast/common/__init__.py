"""Code that the engine and the worker share: messages, errors, input checks and machine limits."""
