# Gradient checkpointing for a model with no switch of its own: name the classes to recompute.
_BASE_: nanogpt.yaml
training: {gradient_checkpointing: [Block]}
gpu: rtx-3090
