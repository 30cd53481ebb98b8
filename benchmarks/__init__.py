"""Measurements against real servers. docs/performance.md and docs/reliability.md hold the results."""
