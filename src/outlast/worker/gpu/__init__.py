"""What a worker does on a GPU before it allocates its cache: the self-check, and the measurement of a step."""
