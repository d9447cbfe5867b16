"""Turns what a pass saw of a loop into plain data."""
