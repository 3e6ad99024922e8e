"""Draws an image with a diffusers pipeline whose models share one budget."""

import argparse
from pathlib import Path

import torch

import headrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pipeline", help="A folder, a name on the Hub, or one file with all the weights")
parser.add_argument("--prompt", default="a water mill at dawn")
parser.add_argument("--lora", type=Path, help="A file of LoRA weights")
parser.add_argument("--budget", default="25%")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("image.png"))
options = parser.parse_args()

pipeline = headrace.load(options.pipeline, budget=options.budget)
if options.lora:
    pipeline.load_lora_weights(options.lora.parent, weight_name=options.lora.name)
generator = torch.Generator().manual_seed(0)
pipeline(options.prompt, num_inference_steps=options.steps, generator=generator).images[0].save(options.out)
print(f"Saved {options.out}. The weights took at most {headrace.stats(pipeline).peak_bytes / 1e6:.0f} MB.")
