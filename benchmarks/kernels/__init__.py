"""Faults inside a model: how many are caught, by the output alone and kernel by kernel, and what that costs."""
