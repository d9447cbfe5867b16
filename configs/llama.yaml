model: {huggingface: hf/llama-1b, task: causal-lm}
batch_size: 2
dims: {tokens: 1024}
training: {precision: bf16}
gpu: rtx-4090
