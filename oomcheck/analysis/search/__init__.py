"""The largest batch, length and budget that fit, and the smallest card."""
