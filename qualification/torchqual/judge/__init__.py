"""Recordings in, findings out. Pure."""
