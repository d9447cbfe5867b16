model:
  huggingface: ../../hf/qwen2.5-1.5b
  task: causal-lm
  attention: eager
  lora:
    r: 32
    target_modules: [q_proj, k_proj, v_proj, o_proj]
batch_size: 2
dims: {seq: 1024}
inputs:
  input_ids:
    shape: [batch, seq]
    dtype: int64
  labels:
    shape: [batch, seq]
    dtype: int64
optimizer: {name: adamw}
training: {precision: fp16, gradient_checkpointing: true, keep_output: until_step_end}
gpu: {name: t4}
