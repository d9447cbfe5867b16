model: {huggingface: ../../hf/qwen3-4-layers, task: causal-lm, lora: {r: 16, lora_dropout: 0.05, target_modules: [q_proj, v_proj]}}
batch_size: 4
dims: {seq: 1024}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16}
gpu: {name: b200, cudnn_scratch_scale: 0}
