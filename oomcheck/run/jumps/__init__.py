"""Moves a long run on by writing its variables."""
