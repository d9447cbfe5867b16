# A full fine-tune with 8-bit optimizer state, and with the embeddings and the first four layers frozen.
_BASE_: llama.yaml
model:
  frozen: [model.embed_tokens, "model.layers.[0-3]"]
optimizer: adamw_8bit
gpu: rtx-4080
