# Training fits, but the evaluation keeps every batch's logits on the GPU for its metrics, and overflows.
_BASE_: llama.yaml
evaluation: {steps: 100, keep_outputs: true}
