"""A config with `command`: the user's own script."""
