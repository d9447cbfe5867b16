"""QLoRA with Unsloth."""

from unsloth import FastLanguageModel  # isort: skip
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, tokenizer = FastLanguageModel.from_pretrained("model", max_seq_length=1024, load_in_4bit=True)
model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth")
data = load_dataset("json", data_files="alpaca.jsonl", split="train").map(lambda row: {"text": row["output"]})
arguments = SFTConfig(
    "out", per_device_train_batch_size=8, num_train_epochs=1, optim="adamw_8bit", report_to="none", dataset_num_proc=1
)
SFTTrainer(model=model, processing_class=tokenizer, train_dataset=data, args=arguments).train()
