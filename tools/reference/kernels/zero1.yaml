# The answer is that of `torchrun --nproc_per_node 4 zero.py --stage 1 --bucket 2e7` on the mock GPU.
model: {huggingface: ../hf/llama-6-layers, task: causal-lm}
batch_size: 2
dims: {tokens: 512}
optimizer: {args: {fused: true}}
training: {precision: bf16, padded: false, keep_output: until_loss}
distributed: {strategy: zero1, reduce_bucket_size: 2.0e+7, world_size: 4}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
