model: {huggingface: ../../hf/llama-1b, task: causal-lm}
batch_size: 2
dims: {seq: 3001}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16, keep_output: until_step_end}
gpu: {name: a100-80gb, cudnn_scratch_scale: 0}
