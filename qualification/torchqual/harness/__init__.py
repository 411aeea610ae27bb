"""Runs a declaration's calls, observes them and builds variants in child processes. No pytest here."""
