"""Run by test_memory.py: `memory_run.py FOLDER BUDGET WORK...`. Prints how far each work raises the process's memory.

FOLDER has the models `tiny` and `large`. Each work runs on the tiny one first, so that imports and the pages of
libraries' code are not counted.
"""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import torch
import transformers

import headrace
from support.converted import Converted

FOLDER, BUDGET = Path(sys.argv[1]), sys.argv[2]
OPTIONS = {"budget": BUDGET, "offload_dir": FOLDER / "offload"}
IDS = torch.arange(3, 9)[None]


def opened(source, **options):
    return headrace.load(source, **OPTIONS | options)


def loading(source):
    opened(source)


def loading_narrow(source):
    opened(source, storage_dtype="bf16")


def streaming(source):
    with headrace.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    headrace.stream(model, source, **OPTIONS)


@torch.no_grad()
def forward(source):
    """From 256 rows on, products take another route."""
    opened(source)(torch.arange(256)[None], use_cache=False, logits_to_keep=1)


def generation(source):
    opened(source).generate(IDS, max_new_tokens=4, do_sample=False)


def long_prompt(source):
    """The large model's KV cache takes 74 MB."""
    headrace.generate(opened(source), [[*range(300)] * 5], max_new_tokens=3)


def backward(source):
    """As for an adapter: gradients pass through every weight, and only the norms get their own."""
    model = opened(source)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    model(IDS, labels=IDS).loss.backward()


@torch.no_grad()
def edits(source):
    model = opened(source)
    for parameter in model.parameters():
        parameter.mul_(0.5)
    model(IDS)


def copying(source):
    """From one streamed model to another. They share the budget."""
    budget = headrace.Budget(BUDGET)
    opened(source, budget=budget).load_state_dict(opened(source, budget=budget).state_dict())


def saving(source):
    headrace.save(opened(source), FOLDER / "saved")


def converting(source):
    """It opens a model whose every weight needs a converter of transformers."""
    return opened(source / "converted", model_class=Converted)


def converting_back(source):
    headrace.save(converting(source), FOLDER / "saved_converted")


def trainer(source):
    return headrace.initialize(model=opened(source), config={"optimizer": {"type": "AdamW"}}, **OPTIONS)[0]


def training(source):
    engine = trainer(source)
    engine.backward(engine(IDS, labels=IDS).loss)
    engine.step()
    engine.save_checkpoint(FOLDER / "runs" / source.name)


def resuming(source):
    """From what `training` saved."""
    trainer(source).load_checkpoint(FOLDER / "runs" / source.name, "global_step1")


def cloning(source):
    """The result is ordinary memory, whatever the budget."""
    return [parameter.clone() for parameter in opened(source).parameters()]


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def growth_bytes(work):
    work(FOLDER / "tiny")
    gc.collect()
    # Memory that the allocator has kept would be reused unnoticed.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    start = status_bytes("VmRSS")
    work(FOLDER / "large")
    return status_bytes("VmHWM") - start


print(json.dumps({name: growth_bytes(globals()[name]) for name in sys.argv[3:]}))
