# A full fine-tune of Llama 8B under DeepSpeed, which need not be installed. Try zero1 and zero2 too.
model: {huggingface: hf/llama-8b, task: causal-lm}
batch_size: 2
dims: {tokens: 4096}
optimizer: {name: adamw, args: {fused: true}}
training: {precision: bf16, gradient_checkpointing: true, keep_output: until_loss}
distributed: {strategy: zero3, world_size: 8}
gpu: h100
