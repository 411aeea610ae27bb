"""Recordings in, findings out: one small module for each check. Pure."""

from torchqual.judge.judgement import Judgement, Measurement
from torchqual.judge.sides import Sides
from torchqual.judge.together import CHECKS, judge

__all__ = ["CHECKS", "Judgement", "Measurement", "Sides", "judge"]
