model: {huggingface: ../../hf/mistral-4-layers, task: causal-lm}
batch_size: 2
dims: {seq: 1024}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
distributed: {strategy: fsdp, world_size: 4, wrap: [MistralDecoderLayer], param_dtype: bfloat16, reduce_dtype: float32}
gpu: {name: a100-80gb, cudnn_scratch_scale: 0}
