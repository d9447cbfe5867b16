command: torchrun --nproc_per_node 8 train.py
gpu: {name: h100, memory: 95GiB, allocator: "expandable_segments:True"}
