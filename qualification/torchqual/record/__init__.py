"""Run a side and record it: eager, golden or the candidate."""
