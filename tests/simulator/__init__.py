"""Runs the real journal, supervisor, scheduler and block pool against a fake model, clock and socket.

A seed decides everything, so a failure repeats: `python -m tests.simulator 1 --first SEED`.
"""
