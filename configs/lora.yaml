# Llama 8B with LoRA, gradient checkpointing and flash attention. flash-attn need not be installed.
model:
  huggingface: hf/llama-8b
  task: causal-lm
  attention: flash_attention_2
  lora: {r: 16, target_modules: [q_proj, v_proj]}
batch_size: 2
dims: {tokens: 2048}
training: {precision: bf16, gradient_checkpointing: true, keep_output: until_loss}
gpu: a100-40gb
