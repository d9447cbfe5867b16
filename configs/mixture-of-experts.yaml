# Mixtral 8x7B with LoRA on four cards. The loop over experts depends on routing, so the worst is assumed.
model:
  huggingface: hf/mixtral-8x7b
  task: causal-lm
  args: {_experts_implementation: eager}
  lora: {r: 16, target_modules: [q_proj, v_proj]}
batch_size: 1
dims: {tokens: 2048}
training: {precision: bf16, keep_output: until_loss}
distributed: {strategy: fsdp, world_size: 4, wrap: [MixtralDecoderLayer]}
gpu: h100
