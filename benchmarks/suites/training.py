"""GPT-2 small on two ranks, against DeepSpeed's ZeRO-3, FSDP2 and DDP. Run as a module, it is one rank."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, figure, memory_field, target

BIN = Path(sys.executable).parent
ADAM = {"lr": 1e-4, "weight_decay": 0.01}
UNTIMED_STEPS, TIMED_STEPS = 2, 4


def trainer(way, model):
    """What to call, and what to do with its loss."""
    import torch

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    if way == "ours":
        import headrace

        engine = headrace.initialize(model=model, config=config | {"optimizer": {"type": "AdamW", "params": ADAM}})[0]
    elif way == "deepspeed":
        import deepspeed

        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
        config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]
    else:
        if way == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        else:
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
            for part in (*model.transformer.h, model):
                fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
        return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())
    return engine, lambda loss: (engine.backward(loss), engine.step())


def one_rank(way):
    import torch
    import transformers

    from headrace.compat.deepspeed import init_distributed

    init_distributed()
    torch.manual_seed(0)
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    call, update = trainer(way, transformers.GPT2LMHeadModel(config))
    ids = torch.randint(50257, (1, 128), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    seconds = []
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        loss = call(ids, labels=ids).loss
        update(loss)
        seconds.append(time.perf_counter() - start)
    if torch.distributed.get_rank() == 0:
        result = {
            "seconds": statistics.median(seconds[UNTIMED_STEPS:]),
            "bytes": memory_field("VmHWM"),
            "loss": loss.item(),
        }
        print("\nresult", json.dumps(result), flush=True)
    torch.distributed.barrier()
    # DeepSpeed can abort while the interpreter shuts down.
    os._exit(0)


def measure(way, ranks=2, shared=True):
    environment = os.environ | {"HEADRACE_SHARED_MEMORY": str(int(shared)), "DS_ACCELERATOR": "cpu"}
    command = [BIN / "headrace", "launch", "--num-processes", str(ranks), "-m", __name__, way]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{way} failed:\n{done.stderr[-4000:]}")
    result = json.loads(done.stdout.rpartition("\nresult ")[2].splitlines()[0])
    label = f"{way}, {ranks} ranks{'' if shared else ', no shared memory'}"
    figure(label, f"{result['seconds']:.2f} s a step, {result['bytes'] / 1e9:.2f} GB a rank, loss {result['loss']:.4f}")
    return result


def help_seconds(program):
    start = time.perf_counter()
    subprocess.run([BIN / program, "launch", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start


def run():
    if importlib.util.find_spec("deepspeed") is None:
        sys.exit("DeepSpeed is not installed. Run the suite with `make bench`.")
    results = {way: measure(way) for way in ("ours", "ddp", "fsdp2", "deepspeed")}
    results["network"] = measure("ours", shared=False)
    if any(abs(each["loss"] / results["ddp"]["loss"] - 1) > 1e-3 for each in results.values()):
        raise RuntimeError("The losses differ.")
    seconds, ours = {way: each["seconds"] for way, each in results.items()}, results["ours"]
    peer = min(seconds["fsdp2"], seconds["deepspeed"])
    target("Speed against the faster sharding peer, both over Gloo", peer / seconds["network"], at_least=1.5)
    target("  with shared memory, which the peers do not use", peer / ours["seconds"], at_least=1.5)
    figure("Time against DDP, both over Gloo", f"{seconds['network'] / seconds['ddp']:.2f}x")
    target("  with shared memory", ours["seconds"] / seconds["ddp"], at_most=1.15)
    leaner = min(results[way]["bytes"] for way in ("fsdp2", "deepspeed"))
    for label, way in (("Peak memory of a rank, of the leaner peer's", "network"), ("  with shared memory", "ours")):
        target(label, 100 * results[way]["bytes"] / leaner, at_most=75, unit="%")
    target("  on three ranks, of that on two", 100 * measure("ours", 3)["bytes"] / ours["bytes"], at_most=100, unit="%")
    theirs, mine = (
        statistics.median(help_seconds(program) for _ in range(3)) for program in ("accelerate", "headrace")
    )
    target(f"launch --help ({mine * 1e3:.0f} ms), speed against accelerate's", theirs / mine, at_least=50)


if __name__ == "__main__":
    one_rank(sys.argv[1])
