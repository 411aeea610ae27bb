"""What runs in a child process around its phase."""
