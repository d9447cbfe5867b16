model:
  huggingface: ../../hf/smollm2-135m
  task: causal-lm
  attention: eager
  lora:
    r: 32
    target_modules: [q_proj, k_proj, v_proj, o_proj]
batch_size: 1
dims: {seq: 4096}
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
