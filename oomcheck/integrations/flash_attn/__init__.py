"""flash-attn, whose memory is that of PyTorch's own flash kernel."""
