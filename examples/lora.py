"""Trains a LoRA adapter on a base model that streams through a budget, and saves the two merged."""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

import headrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("mill.txt"))
parser.add_argument("--budget", default="64MB")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--out", type=Path, default=Path("lora-model"))
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
batches = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt").input_ids.split(128, dim=1)

base = headrace.load(options.model, budget=options.budget)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
for step in range(options.steps):
    ids = batches[step % len(batches)].to(model.device)
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

headrace.save(model.merge_and_unload(), options.out)
tokenizer.save_pretrained(options.out)
print(f"Saved {options.out}. The weights took at most {headrace.stats(base).peak_bytes / 1e6:.0f} MB.")
