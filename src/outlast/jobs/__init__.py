"""Resumable batch jobs, which read a dataset and write one line of output per row."""
