"""transformers: models without their weights, and the Trainer."""
