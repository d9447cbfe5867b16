# Whisper small from a NeMo manifest, here a synthetic one. Every clip is padded to 30 s, so only the text varies.
model: {huggingface: hf/whisper-small, task: speech-seq2seq}
batch_size: 16
dims:
  tokens: {column: text, measure: words, scale: 1.3, add: 5}
data: {file: data/synthetic-manifest.json, epochs: 2}
training: {precision: fp16-mixed, keep_output: until_loss}
gpu: rtx-3090
