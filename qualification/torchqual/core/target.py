"""Stored pickles name this module."""

from torchqual.declare.target import Function

__all__ = ["Function"]
