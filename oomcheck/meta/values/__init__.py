"""The values of those meta tensors whose values can be known, such as masks and lengths."""
