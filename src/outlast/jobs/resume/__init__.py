"""The output file, and the state that lets a job resume."""
