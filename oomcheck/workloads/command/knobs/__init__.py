"""Finds the settings of a script in its command and its files, and rewrites them."""
