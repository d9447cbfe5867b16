trainer: {max_epochs: 2, logger: false}
data:
  batch_size: 8
