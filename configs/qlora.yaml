# Llama 8B in 4 bits, with a paged 8-bit optimizer. bitsandbytes need not be installed.
model:
  huggingface: hf/llama-8b
  task: causal-lm
  quantization: nf4
  lora: {r: 16, lora_dropout: 0.05, target_modules: all-linear}
batch_size: 1
dims: {tokens: 2048}
optimizer: paged_adamw_8bit
training: {precision: bf16-mixed, gradient_checkpointing: true, keep_output: until_loss}
gpu: rtx-4090
