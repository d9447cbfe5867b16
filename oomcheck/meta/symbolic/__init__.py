"""Sizes that are expressions in the batch's shape. docs/architecture.md says why they are not PyTorch's own."""
