"""What calls leave behind: in weights, in attributes and in memory."""
