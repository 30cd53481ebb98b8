"""What a dataset's columns mean."""
