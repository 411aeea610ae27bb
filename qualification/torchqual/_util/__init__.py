"""Helpers that know nothing of checks or recipes."""
