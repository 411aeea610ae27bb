"""Stored pickles name this module."""

from torchqual.recipes.packages.handle import Package

__all__ = ["Package"]
