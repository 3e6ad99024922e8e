"""GPT-2 small on two hosts, which are network namespaces, over a link of 1 Gbit/s. Run as a module, it is one rank."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, figure, in_new_process, target

PROGRAM = Path(sys.executable).with_name("headrace")
LINK = "tbf rate 1gbit burst 256kb latency 10ms"
# Each rank's sequences of 128 tokens. With three, compute and transfers take about as long as each other, which is the
# hardest case. With one the transfers take longer, and with six the compute does.
BATCHES = (1, 3, 6)
UNTIMED_STEPS, TIMED_STEPS = 1, 3
ADAM = {"lr": 1e-4, "weight_decay": 0.01}


def bytes_sent():
    rows = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next((int(row[9]) for row in rows if row[0] == "wire"), 0)


def transfer_seconds(size):
    """How long the idle ranks take to send each other so many bytes at once."""
    import torch
    import torch.distributed as dist

    mine, theirs = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
    other, seconds = 1 - dist.get_rank(), []
    for _ in range(2):
        dist.barrier()
        start = time.perf_counter()
        for work in [dist.irecv(theirs, other), dist.isend(mine, other)]:
            work.wait()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def gpt2():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def ids_of(rank, batch):
    import torch

    return torch.randint(50257, (batch, 128), generator=torch.Generator().manual_seed(rank))


def plain_loss():
    """Rank 0's last loss with the first batch, from one process of plain PyTorch."""
    import torch

    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        losses = [model(ids, labels=ids).loss for ids in (ids_of(rank, BATCHES[0]) for rank in range(2))]
        (sum(losses) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return losses[0].item()


def time_steps(engine, batch):
    ids, readings = ids_of(engine.global_rank, batch), []
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        before = time.perf_counter(), time.process_time(), bytes_sent()
        loss = engine(ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        readings.append((time.perf_counter() - before[0], time.process_time() - before[1], bytes_sent() - before[2]))
    seconds, busy, sent = map(statistics.median_low, zip(*readings[UNTIMED_STEPS:], strict=True))
    return {"seconds": seconds, "busy": busy, "sent": sent, "loss": loss.item()}


def one_rank():
    import torch
    import torch.distributed as dist

    import headrace

    config = {"optimizer": {"type": "AdamW", "params": ADAM}, "zero_optimization": {"stage": 3}}
    engine = headrace.initialize(model=gpt2(), config=config, device="cpu")[0]
    result = {"batches": [time_steps(engine, batch) for batch in BATCHES]}
    # A step sends the same bytes whatever its batch.
    size = torch.tensor(min(each["sent"] for each in result["batches"]))
    dist.broadcast(size, 0)
    if size:
        result |= {"sent": int(size), "transfers": transfer_seconds(int(size))}
    if dist.get_rank() == 0:
        print("\nresult", json.dumps(result), flush=True)


@contextlib.contextmanager
def two_hosts():
    """Yields the names of the namespaces, or None if this process cannot make them."""
    names = [f"headrace-{os.getpid()}-{side}" for side in range(2)]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip -n {names[0]} link add wire type veth peer wire netns {names[1]}")
    for side, name in enumerate(names):
        commands += [f"ip -n {name} address add 10.9.0.{side + 1}/24 dev wire"]
        commands += [f"ip -n {name} link set {link} up" for link in ("wire", "lo")]
        commands += [f"tc -n {name} qdisc add dev wire root {LINK}"]
    if not (shutil.which("ip") and shutil.which("tc")):
        yield None
        return
    try:
        yield names if all(subprocess.run(command.split()).returncode == 0 for command in commands) else None
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def measure(commands, **variables):
    """Runs the launchers of one job, with one thread a rank, and returns what rank 0 has found."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    with tempfile.TemporaryFile("w+") as log:
        launchers = [
            subprocess.Popen(
                [*each, "--timeout", "300", "-m", __name__], cwd=ROOT, env=environment, stdout=log, stderr=log
            )
            for each in commands
        ]
        statuses = [launcher.wait() for launcher in launchers]
        log.seek(0)
        output = log.read()
    if any(statuses):
        raise RuntimeError(f"The job failed:\n{output[-4000:]}")
    return json.loads(output.rpartition("\nresult ")[2].splitlines()[0])


def described(step):
    """In shared memory the two figures are close, unless other programs have taken the cores."""
    return f"{step['seconds']:.2f} s, of which its core works for {step['busy']:.2f} s"


def run():
    with two_hosts() as hosts:
        if hosts is None:
            print("SKIPPED: two hosts need root, iproute2, and a kernel with veth and tbf.")
            return
        job = [PROGRAM, "launch", "--num-machines", "2", "--main-process-ip", "10.9.0.1", "--machine-rank"]
        commands = [["ip", "netns", "exec", name, *job, str(side)] for side, name in enumerate(hosts)]
        apart = measure(commands, GLOO_SOCKET_IFNAME="wire", HEADRACE_SHARED_MEMORY="0")
    together = measure([[PROGRAM, "launch", "--num-processes", "2"]], HEADRACE_SHARED_MEMORY="1")
    if abs((loss := apart["batches"][0]["loss"]) / (expected := in_new_process(plain_loss)) - 1) > 1e-3:
        raise RuntimeError(f"The loss is {loss}, but plain PyTorch's is {expected}.")
    sent, transfers = apart["sent"], apart["transfers"]
    figure(
        f"Transfers: a step's {sent / 1e6:.0f} MB each way, by themselves",
        f"{transfers:.2f} s ({8 * sent / transfers / 1e9:.2f} Gbit/s)",
    )
    for batch, two, one in zip(BATCHES, apart["batches"], together["batches"], strict=True):
        if abs(two["loss"] / one["loss"] - 1) > 1e-4:
            raise RuntimeError(f"The loss is {two['loss']} on two hosts, but {one['loss']} on one.")
        figure(f"{batch} x 128 tokens a rank: compute, as a step in shared memory", described(one))
        figure("  a step on two hosts", described(two))
        target(
            "  against the larger of compute and transfers",
            two["seconds"] / max(one["seconds"], transfers),
            at_most=1.25,
        )


if __name__ == "__main__":
    one_rank()
