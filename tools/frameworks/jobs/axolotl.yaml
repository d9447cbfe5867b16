base_model: model
datasets:
  - path: alpaca.jsonl
    type: alpaca
dataset_prepared_path: prepared
output_dir: out
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 1024
sample_packing: true
micro_batch_size: 8
gradient_accumulation_steps: 1
num_epochs: 1
optimizer: adamw_torch
learning_rate: 0.0002
bf16: auto
flash_attention: true
dataset_num_proc: 1
