"""Run by test_disk_training.py: `disk_run.py FOLDER OFFLOAD_DIR STEPS`. It resumes, and saves after every step."""

import sys
from pathlib import Path

import torch
from torch import nn

import headrace

folder, offload_dir, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh(), nn.Dropout(0.2))))
schedule = {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 9}}
config = {"optimizer": {"type": "AdamW"}, "scheduler": schedule}
engine = headrace.initialize(model=model, config=config, budget="300KB", offload_dir=offload_dir)[0]
engine.load_checkpoint(folder)
while engine.global_steps < steps:
    print("step", engine.global_steps, flush=True)
    x = torch.randn(4, 256)
    engine.backward((engine(x) - x).square().mean())
    engine.step()
    engine.save_checkpoint(folder, f"parity-{engine.global_steps % 2}")
headrace.save(engine, folder / "final")
