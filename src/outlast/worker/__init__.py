"""The restartable process that schedules and runs the model. It sees only sequences, never whole requests."""
