model: {huggingface: ../../hf/qwen3-4-layers, task: causal-lm}
batch_size: 20
dims: {seq: 1024}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16, gradient_checkpointing: true, keep_output: until_loss}
gpu: {name: l40s, overhead: 523MiB, cudnn_scratch_scale: 0}
