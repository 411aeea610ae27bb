"""Helpers that recipes and the harness share. No pytest here."""
