"""Stored pickles name this module."""

from torchqual.recipes.packages.dispatcher import Dispatcher

__all__ = ["Dispatcher"]
