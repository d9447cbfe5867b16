"""Picks up the Python that trains, wherever a command starts it."""
