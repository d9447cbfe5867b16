"""Measures on a real GPU what the mock GPU cannot tell."""
