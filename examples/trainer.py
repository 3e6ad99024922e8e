"""Trains every weight of a model with transformers' Trainer. Run again with more steps, it resumes.

It knows nothing of headrace. To keep its weights, gradients and AdamW's state within a budget:

    headrace exec --budget 128MB python trainer.py
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("mill.txt"))
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--deepspeed", help="A DeepSpeed configuration, to shard the model among a launcher's ranks")
parser.add_argument("--out", type=Path, default=Path("tuned-model"))
options = parser.parse_args()

arguments = TrainingArguments(
    options.out,
    max_steps=options.steps,
    per_device_train_batch_size=1,
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    train_sampling_strategy="sequential",
    logging_steps=1,
    deepspeed=options.deepspeed,
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in ids.split(128)]

model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*")))
trainer.save_model()
tokenizer.save_pretrained(options.out)
