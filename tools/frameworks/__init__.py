"""A small job for each of the most used frameworks, checked with the command that its users type."""
