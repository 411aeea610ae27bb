"""Records of a run, and their views. No torch here."""
