"""Where sequences are computed, and how a worker is supervised."""
