"""Decides what each step computes. Nothing here touches a tensor, a file or a clock."""
