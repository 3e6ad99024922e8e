"""Trains every weight of a model with its parameters, gradients and Adam state on the disk. Run again, it resumes."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import headrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("mill.txt"))
parser.add_argument("--budget", default="128MB")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--out", type=Path, default=Path("tuned-model"))
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
batches = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt").input_ids.split(128, dim=1)

model = headrace.load(options.model, budget=options.budget).train()
config = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
engine, *_ = headrace.initialize(model=model, config=config, budget=options.budget)
engine.load_checkpoint(options.out / "run")
for step in range(engine.global_steps, options.steps):
    ids = batches[step % len(batches)].to(engine.device)
    loss = engine(ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    print(f"step {step}: loss {loss.item():.3f}")

engine.save_checkpoint(options.out / "run", "last")
headrace.save(engine, options.out)
tokenizer.save_pretrained(options.out)
print(f"Saved {options.out}. The training state took at most {headrace.stats(engine).peak_bytes / 1e6:.0f} MB.")
