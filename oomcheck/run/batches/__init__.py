"""The script's loaders: what their batches hold, and the feeding of them."""
