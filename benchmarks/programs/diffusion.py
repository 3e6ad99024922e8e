"""A diffusers pipeline. It knows nothing of headrace, and prints what it measured as JSON."""

import argparse
import json
import os
import re
import statistics
import time
from pathlib import Path

import diffusers
import torch

parser = argparse.ArgumentParser()
parser.add_argument("pipeline", type=Path)
parser.add_argument("image", type=Path)
parser.add_argument("--evict", type=Path, help="A folder to drop from the page cache before each step")
parser.add_argument("--offload", choices=["block_level", "leaf_level"], help="Group offloading, into that folder")
options = parser.parse_args()


def evict(*_):
    for path in filter(Path.is_file, options.evict.rglob("*")) if options.evict else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {}


pipeline = diffusers.DiffusionPipeline.from_pretrained(options.pipeline)
for name in ("text_encoder", "unet", "vae") if options.offload else ():
    diffusers.hooks.apply_group_offloading(
        getattr(pipeline, name),
        torch.device("cpu"),
        offload_type=options.offload,
        num_blocks_per_group=1,
        offload_to_disk_path=str(options.evict / name),
    )
os.sync()
seconds = []
for _ in range(3):
    evict()
    start = time.perf_counter()
    settings = {"height": 256, "width": 256, "num_inference_steps": 4, "generator": torch.Generator().manual_seed(0)}
    image = pipeline("a mill", output_type="pt", callback_on_step_end=evict, **settings).images
    seconds.append(time.perf_counter() - start)
torch.save(image, options.image)
peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
print("\nresult", json.dumps({"seconds": statistics.median(seconds), "bytes": peak}))
