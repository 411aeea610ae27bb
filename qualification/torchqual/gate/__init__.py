"""A service's start-up gate."""
