"""Tensors in, a frozen Comparison out. Pure."""

from torchqual.comparison.bounds import Bounds
from torchqual.comparison.compare import compare
from torchqual.comparison.precision import Precision
from torchqual.comparison.results import Comparison, Mismatch, OutputComparison

__all__ = ["Bounds", "Comparison", "Mismatch", "OutputComparison", "Precision", "compare"]
