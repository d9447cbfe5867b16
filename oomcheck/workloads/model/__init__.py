"""A config with `model`: oomcheck's own loop around the user's model."""
