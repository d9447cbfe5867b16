# A full fine-tune of Llama 8B on eight cards: fp32 shards, gathered in bf16.
model: {huggingface: hf/llama-8b, task: causal-lm}
batch_size: 2
dims: {tokens: 4096}
training: {gradient_checkpointing: true, clip_grad_norm: 1, keep_output: until_loss}
distributed:
  strategy: fsdp
  world_size: 8
  wrap: [LlamaDecoderLayer]
  param_dtype: bfloat16
  reduce_dtype: float32
gpu: h100
