"""Diagnosis, reproductions and pictures."""
