"""One epoch under transformers' Trainer."""

import tempfile
import time
from typing import Any

import fine_tuning
from transformers import Trainer, TrainerCallback, TrainingArguments


class TimeLimit(TrainerCallback):
    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= time.monotonic() - fine_tuning.STARTED > fine_tuning.OPTIONS.seconds


arguments = TrainingArguments(
    tempfile.gettempdir(),
    num_train_epochs=1,
    max_steps=fine_tuning.OPTIONS.steps,
    per_device_train_batch_size=fine_tuning.BATCH_SIZE,
    bf16=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
limits = [TimeLimit()] if fine_tuning.OPTIONS.seconds else []
trainer = Trainer(fine_tuning.model(), arguments, fine_tuning.collate, fine_tuning.samples(), callbacks=limits)
print(trainer.train().global_step)
