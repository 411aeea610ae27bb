"""Task metrics: one number for an output, over all inputs. docs/metrics.md explains them."""

from torchqual.comparison.metrics.built_in import agreement, cosine, kl, psnr
from torchqual.comparison.metrics.metric import Budget, Metric, checked_metrics, split_budget
from torchqual.comparison.metrics.scoring import IncomparableError, Score, score

__all__ = [
    "Budget",
    "IncomparableError",
    "Metric",
    "Score",
    "agreement",
    "checked_metrics",
    "cosine",
    "kl",
    "psnr",
    "score",
    "split_budget",
]
