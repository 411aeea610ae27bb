"""Measurements of the gate and of its speed. docs/figures.md has the results."""
