"""The ranks other than the first: what they put on its card, and whether they need more on their own."""
