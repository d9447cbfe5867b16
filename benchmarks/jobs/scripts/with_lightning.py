"""One epoch under Lightning."""

import fine_tuning
import lightning
import torch


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = fine_tuning.model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    accelerator="gpu",
    precision="bf16-mixed",
    max_epochs=1,
    max_steps=fine_tuning.OPTIONS.steps,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(LanguageModel(), fine_tuning.loader())
print(trainer.global_step)
