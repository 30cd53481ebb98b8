"""A worker that is several processes, for tensor parallelism. Rank 0 leads, and the others only run forward passes."""
