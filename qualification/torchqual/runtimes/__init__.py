"""What differs by back end."""
