"""transformers' Trainer with its defaults. It knows nothing of headrace, and prints what it measured as JSON."""

import argparse
import itertools
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--tokens", type=int)
parser.add_argument("--steps", type=int)
parser.add_argument("--deepspeed")
parser.add_argument("--scratch")
options = parser.parse_args()
ends = []


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


with tempfile.TemporaryDirectory(dir=options.scratch) as out:
    more = {}
    if options.deepspeed:
        import deepspeed

        deepspeed.init_distributed("gloo")
        more = {"deepspeed": options.deepspeed, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        out, max_steps=options.steps, per_device_train_batch_size=1, logging_steps=1, use_cpu=True, **more
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ids = torch.randint(20_000, (64, options.tokens), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock])
    start = time.perf_counter()
    trainer.train()
    result = {
        "seconds": time.perf_counter() - start,
        "step_seconds": statistics.median(end - before for before, end in itertools.pairwise(ends[1:])),
        "bytes": 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
print("\nresult", json.dumps(result), flush=True)
if options.deepspeed:
    torch.distributed.barrier()
    os._exit(0)  # DeepSpeed can abort while the interpreter shuts down.
