"""Stored pickles name this module."""

from torchqual.recipes.vae.vae3d import EncodeBy, VaeSetup, _Compiled

__all__ = ["EncodeBy", "VaeSetup", "_Compiled"]
