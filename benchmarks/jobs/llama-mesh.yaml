model: {huggingface: ../../configs/hf/llama-1b, task: causal-lm, args: {num_hidden_layers: 4}}
batch_size: 4
dims: {tokens: 2048}
training: {precision: bf16, padded: false}
distributed: {strategy: fsdp, world_size: 8, tensor_parallel: 2}
gpu: h100
