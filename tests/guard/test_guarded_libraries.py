"""Real libraries save, rotate and read back under the guard."""

import importlib.util

import pytest

TORCH = """
    import torch, safetensors.torch
    torch.save(torch.ones(2), "out/checkpoint-1/model.bin")
    safetensors.torch.save_file({"w": torch.ones(3)}, "out/model.safetensors")
    print(len(torch.load("out/checkpoint-1/model.bin", mmap=True)))
    print(len(safetensors.torch.load_file("out/model.safetensors")["w"]))
    print(len(list(torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2, num_workers=2))))
"""
TRAINER = """
    import datasets, tokenizers, transformers
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
    with open("data.jsonl", "w") as file:
        file.write('{"text": "b"}\\n' * 6)
    data = datasets.load_dataset("json", data_files="data.jsonl", split="train")
    data = data.map(lambda row: {"input_ids": [1, 1], "labels": [1, 1]}, num_proc=2)
    data.to_parquet("data.parquet")
    assert len(datasets.load_dataset("parquet", data_files="data.parquet", split="train")) == 6
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=2)
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, save_steps=1, save_total_limit=1, per_device_train_batch_size=2, use_cpu=True
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-3")
    print(len(transformers.AutoTokenizer.from_pretrained("out/checkpoint-3")) > 1, *os.listdir("out"))
"""
LIGHTNING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 2)))
    Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    print(*os.listdir("lightning_logs/version_0/checkpoints"))
"""


def require(*names):
    for name in names:
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")


def test_torch_saves_and_loader_workers_run(worker):
    require("safetensors")
    assert worker.run(TORCH, imports="torch safetensors.torch") == ["2", "3", "4"]


def test_trainer_and_lightning_rotate_their_checkpoints_and_datasets_maps(main_worker):
    require("transformers", "accelerate", "datasets", "lightning")
    printed = main_worker.run(TRAINER + LIGHTNING, imports="torch datasets")
    assert printed[printed.index("checkpoint-3") - 1] == "True" and printed[-1] == "epoch=1-step=4.ckpt"
