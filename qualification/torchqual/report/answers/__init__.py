"""The questions that come after a verdict: which variant, how much a pass means, and what has changed."""
