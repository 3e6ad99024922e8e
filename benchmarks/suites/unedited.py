"""The programs of benchmarks/programs, under `headrace exec` and without it."""

import importlib.util
import json
import os
import statistics
import string
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import DATA, ROOT, chosen_parts, disk_bandwidth, disk_write_bandwidth, figure, files_in, target
from benchmarks.models import generated

PROGRAM = Path(sys.executable).with_name("headrace")
PROGRAMS = ROOT / "benchmarks/programs"


def measure(label, *command, **variables):
    """With several ranks, the largest of each figure."""
    environment = os.environ | {"DS_ACCELERATOR": "cpu"} | variables
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode != 0 or "cannot stream" in done.stderr:
        raise RuntimeError(f"{label} failed:\n{done.stderr[-4000:]}")
    ranks = [json.JSONDecoder().raw_decode(text)[0] for text in done.stdout.split("\nresult ")[1:]]
    result = {key: max(each[key] for each in ranks) for key in ranks[0]}
    step = f", {result['step_seconds']:.2f} s a step" if "step_seconds" in result else ""
    figure(label, f"{result['seconds']:.1f} s{step}, {result['bytes'] / 1e9:.2f} GB")
    return result


def in_turns(*runs):
    """The best figures of each of these functions in two rounds, since the machine's speed moves by the minute."""
    rounds = [[each() for each in runs] for _ in range(2)]
    return [{key: min(first[key], second[key]) for key in first} for first, second in zip(*rounds, strict=True)]


def check_losses(ours, theirs):
    worst = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    figure("  largest difference between the losses", f"{worst:.1e}")
    if worst > 1e-3:
        raise RuntimeError(f"The losses differ: {ours['losses']} and {theirs['losses']}.")


def trainer():
    script = [sys.executable, PROGRAMS / "trainer.py", "HuggingFaceTB/SmolLM2-360M-Instruct", "--scratch", DATA]
    script += ["--tokens", 512, "--steps", 8]
    plain = measure("Trainer on SmolLM2-360M, 8 steps and a checkpoint, plain", *script)
    ours = measure("  in 256 MB", PROGRAM, "exec", "--budget", "256MB", "--offload-dir", DATA, *script)
    check_losses(ours, plain)
    figure("  the disk's direct writes", f"{disk_write_bandwidth(DATA) / 1e9:.1f} GB/s")
    target("Peak memory, of the plain run's", 100 * ours["bytes"] / plain["bytes"], at_most=35, unit="%")
    target("Time of a step", ours["step_seconds"] / plain["step_seconds"], at_most=1.5)
    target("Time of the whole run", ours["seconds"] / plain["seconds"], at_most=1.5)


def deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        sys.exit("DeepSpeed is not installed. Run the suite with `make bench`.")
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    buckets = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    results = {}
    for name, zero in (("auto buckets", dict.fromkeys(buckets, "auto")), ("default buckets", {})):
        (config := DATA / "stage-3.json").write_text(
            json.dumps(dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": 3} | zero})
        )
        script = [PROGRAM, "launch", "--num-processes", 2, PROGRAMS / "trainer.py", "openai-community/gpt2"]
        script += ["--tokens", 128, "--steps", 8, "--deepspeed", config, "--scratch", DATA]
        theirs = partial(measure, f"Trainer on GPT-2, stage 3, {name}, DeepSpeed", *script)
        ours = partial(measure, "  ours, over Gloo too", PROGRAM, "exec", *script, HEADRACE_SHARED_MEMORY="0")
        results[name] = in_turns(theirs, ours)
        check_losses(*results[name])
    for name, (_, ours) in results.items():
        fastest, leanest = (min(theirs[key] for theirs, _ in results.values()) for key in ("step_seconds", "bytes"))
        target(f"Speed with {name}, against DeepSpeed's best", fastest / ours["step_seconds"], at_least=1.5)
        target("  peak memory of a rank, of DeepSpeed's least", 100 * ours["bytes"] / leanest, at_most=75, unit="%")


def write_pipeline(folder):
    """The shapes of Stable Diffusion 1, in float32."""
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(sample_size=32, cross_attention_dim=768)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    words = ["<|startoftext|>", "<|endoftext|>", *(a + end for a in string.ascii_lowercase for end in ("", "</w>"))]
    tokenizer = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=77)
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (vae, transformers.CLIPTextModel(text), tokenizer, unet, scheduler)
    diffusers.StableDiffusionPipeline(*parts, None, None, None, False).save_pretrained(folder)


def diffusion():
    import torch

    folder = generated("stable-diffusion", write_pipeline)
    size = sum(path.stat().st_size for path in files_in(folder))
    figure("A pipeline of random weights", f"{size / 1e9:.2f} GB, on a disk of {disk_bandwidth(folder) / 1e9:.1f} GB/s")

    images = {}

    def run_one(label, before=(), offload=None, evict=None):
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            more = ["--offload", offload, "--evict", scratch] if offload else ["--evict", evict] if evict else []
            image = Path(scratch, "image.pt")
            result = measure(label, *before, sys.executable, PROGRAMS / "diffusion.py", folder, image, *more)
            images[label] = torch.load(image)
            return result

    kinds = ("block_level", "leaf_level")
    resident, ours, *offloaded = in_turns(
        partial(run_one, "An image of 32 x 32 latents in 4 steps, resident"),
        partial(run_one, "  at 25%, cold", [PROGRAM, "exec", "--budget", "25%"], evict=folder),
        *(partial(run_one, f"  diffusers' {kind} offloading to disk, cold", offload=kind) for kind in kinds),
    )
    (expected, image, *_), theirs = images.values(), min(each["seconds"] for each in offloaded)
    figure("  largest difference between the images", f"{(image - expected).abs().max():.1e}")
    if (image - expected).abs().max() > 1 / 255:
        raise RuntimeError("The images differ.")
    target("Time against the resident pipeline", ours["seconds"] / resident["seconds"], at_most=1.1)
    target("Time against group offloading", ours["seconds"] / theirs, at_most=1)


def start():
    def seconds(*before):
        began = time.perf_counter()
        subprocess.run([*before, sys.executable, "-c", "pass"], check=True)
        return time.perf_counter() - began

    plain, ours = map(statistics.median, zip(*((seconds(), seconds(PROGRAM, "exec")) for _ in range(50)), strict=True))
    target(f"python -c pass ({plain * 1e3:.1f} ms), longer under exec by", 1e3 * (ours - plain), at_most=20, unit=" ms")


def run(*parts):
    DATA.mkdir(parents=True, exist_ok=True)
    for part in chosen_parts(parts, {each.__name__: each for each in (start, trainer, deepspeed, diffusion)}):
        part()
