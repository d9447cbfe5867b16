output_dir: out
model:
  _component_: torchtune.models.qwen2.lora_qwen2
  lora_attn_modules: [q_proj, v_proj]
  lora_rank: 16
  lora_alpha: 32
  apply_lora_to_mlp: true
  vocab_size: 32000
  num_layers: 6
  num_heads: 8
  num_kv_heads: 2
  embed_dim: 512
  intermediate_dim: 2048
  max_seq_len: 4096
  tie_word_embeddings: true
tokenizer:
  _component_: torchtune.models.qwen2.qwen2_tokenizer
  path: model/vocab.json
  merges_file: model/merges.txt
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: model
  checkpoint_files: [model.safetensors]
  output_dir: out
  model_type: QWEN2
resume_from_checkpoint: false
dataset: {_component_: torchtune.datasets.alpaca_dataset, source: json, data_files: alpaca.jsonl}
seed: 0
shuffle: true
batch_size: 8
epochs: 1
max_steps_per_epoch: null
gradient_accumulation_steps: 2
optimizer: {_component_: torch.optim.AdamW, lr: 3.0e-4}
lr_scheduler: {_component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup, num_warmup_steps: 4}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: out}
device: cuda
dtype: bf16
compile: false
enable_activation_checkpointing: true
