"""Tells you before launch whether a PyTorch training job will run out of GPU memory."""
