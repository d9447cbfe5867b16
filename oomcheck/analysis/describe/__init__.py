"""Turns replays into the fields and sentences of a result."""
