model: {huggingface: ../../hf/neox-4-layers, task: causal-lm}
batch_size: 2
dims: {seq: 1024}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16}
distributed: {strategy: fsdp, world_size: 16, wrap: [GPTNeoXLayer], reshard_after_forward: false}
gpu: {name: h100, cudnn_scratch_scale: 0}
