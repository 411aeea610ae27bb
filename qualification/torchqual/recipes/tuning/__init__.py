"""The autotune repair."""
