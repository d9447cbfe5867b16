model: {huggingface: ../../configs/hf/llama-1b, task: causal-lm}
batch_size: 8
dims: {tokens: 256}
training: {precision: bf16, padded: true}
evaluation:
  steps: 1
  generate: {max_new_tokens: 4096, do_sample: true, pad_token_id: 0}
gpu: h100
