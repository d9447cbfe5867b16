# The answer is that of `torchrun --nproc_per_node 4 zero.py --stage 3 --bucket 1e7 --live 3e7` on the mock GPU.
model: {huggingface: ../hf/llama-6-layers, task: causal-lm}
batch_size: 2
dims: {tokens: 512}
optimizer: {args: {fused: true}}
training: {precision: bf16, padded: false, keep_output: until_loss}
distributed: {strategy: zero3, reduce_bucket_size: 1.0e+7, max_live_parameters: 3.0e+7, world_size: 4}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
