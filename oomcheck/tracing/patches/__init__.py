"""Replacements in torch, `random` and NumPy that make a process with no GPU look like one with a GPU."""
