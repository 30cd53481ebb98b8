"""The disposable process that schedules and computes. It knows single sequences only."""
