"""Task metrics, which say in a task's own terms how far a variant is from the full-precision eager model."""

from torchqual.comparison.metrics import Metric, agreement, cosine, kl, psnr

__all__ = ["Metric", "agreement", "cosine", "kl", "psnr"]
