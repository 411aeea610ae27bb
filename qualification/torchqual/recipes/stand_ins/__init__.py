"""Models whose target has been replaced."""
