"""The pytest side: the checklist, and the run that feeds it."""
