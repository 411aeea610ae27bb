"""Holds only what stored pickles name."""
