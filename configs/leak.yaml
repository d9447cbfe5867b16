# Every step leaves a tensor behind. The report names the line, and the step at which the card is full.
_BASE_: failures/char-lstm.yaml
loss: models/logging_loss.py:loss
training: {max_steps: 5000}
