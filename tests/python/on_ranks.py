"""Run by test_training.py on every rank of a job: `on_ranks.py FOLDER CASE...`. The reference is one plain process."""

import contextlib
import copy
import importlib
import math
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace
from headrace.compat import deepspeed

if os.environ.get("HEADRACE_TEST_DEVICE") == "toy":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    importlib.import_module("support.devices")

FOLDER = Path(sys.argv[1])
deepspeed.init_distributed()
RANK, SIZE, BATCH = dist.get_rank(), dist.get_world_size(), 6
ADAM = {"lr": 0.01, "betas": [0.8, 0.99], "eps": 1e-4, "weight_decay": 0.1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(13), nn.Linear(13, 29), nn.Linear(29, 13)
        self.norm.requires_grad_(False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """Odd sizes, a tie, frozen norms, and experts: one that is never used, and one that is used only at the start."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant, self.table, self.head = reentrant, nn.Embedding(17, 13), nn.Linear(13, 17, bias=False)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.experts = nn.ModuleDict({name: nn.Linear(13, 13) for name in "abcde"})
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, samples):
        losses = []
        for ids, route in samples:
            x = self.table(ids)
            for block in self.blocks:
                x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            for name in route:
                x = self.experts[name](x)
            losses.append(nn.functional.cross_entropy(self.head(x * self.gain).float(), ids.flip(0)))
        return torch.stack(losses).mean()


def build(**options):
    torch.manual_seed(0)
    return Model(**options)


def batch(step):
    """Its samples go to the ranks in turn, so they route differently, and one meets a new length alone."""
    generator = torch.Generator().manual_seed(step)
    routes = ["aa", "", "b", "c" if step == 0 else "", "", "ab"]
    return [
        (torch.randint(17, (7 if (step, i) == (3, 1) else 5,), generator=generator), routes[i]) for i in range(BATCH)
    ]


def config(stage=3, **more):
    sharding = {
        "stage": stage,
        "stage3_param_persistence_threshold": 20,
        "reduce_bucket_size": 300,
        "stage3_prefetch_bucket_size": 7e2,
    }
    optimizer = {"type": "AdamW", "params": ADAM}
    return {
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "zero_optimization": sharding,
        "optimizer": optimizer,
    } | more


def train(engine, steps):
    for step in steps:
        engine.backward(engine([(ids.to(engine.device), route) for ids, route in batch(step)[RANK::SIZE]]))
        engine.step()


def reference(steps, make=lambda parameters: torch.optim.AdamW(parameters, **ADAM), rate=None):
    model = build()
    optimizer = make(model.parameters())
    for step in range(steps):
        (model(batch(step)) / 2).backward()
        if step % 2:
            optimizer.param_groups[0]["lr"] = rate(step // 2) if rate else optimizer.param_groups[0]["lr"]
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_same(model, expected, tolerance=2e-5):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        actual = {name: tensor.clone().float().cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(actual, dict(expected.state_dict()), rtol=0, atol=tolerance)


def start(model=None, **arguments):
    model = build() if model is None else model
    return headrace.initialize(model=model, **{"config": config()} | arguments)[0]


def stages():
    for stage in range(4):
        torch.manual_seed(RANK)
        engine = start(Model(), config=config(stage))
        train(engine, range(6))
        assert_same(engine.module, reference(6))
    assert engine.global_steps == 3
    assert engine.module.head.weight is engine.module.table.weight
    assert engine.module.table.weight.ds_tensor.numel() <= math.ceil(17 / SIZE) * 13
    assert not any(shard.native.is_gathered for shard in engine._sharded.shown)


def recomputation():
    for reentrant in (True, False):
        engine = start(build(reentrant=reentrant))
        train(engine, range(4))
        assert_same(engine.module, reference(4))


def compiled():
    engine = start()
    engine.compile(backend="aot_eager")
    train(engine, range(6))
    assert_same(engine.module, reference(6))
    assert next(each for each in headrace.compile_report(engine) if each.name == "Block").graphs > 0


def skipped_frames():
    class Skipped(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.ModuleList(nn.Linear(9, 9) for _ in range(3))

        @torch.compiler.disable
        def untraced(self, x):
            return self.layers[1](x)

        def forward(self, x):
            return self.layers[2](self.untraced(self.layers[0](x).relu())).sum()

    plain, x = Skipped(), torch.ones(2, 9)
    engine = start(Skipped(), config=config(gradient_accumulation_steps=1, gradient_clipping=0))
    engine.compile(backend="aot_eager")
    engine(x)
    engine.backward(engine(x))
    engine.step()
    plain(x).backward()
    torch.optim.AdamW(plain.parameters(), **ADAM).step()
    assert_same(engine.module, plain)
    assert "compiler.disable" in repr(torch._dynamo.utils.counters)
    assert engine._deepcompile_z3_eager_fallback.stats()["total_gathered_params"] >= 3


def own_optimizers():
    for make in (
        lambda p: torch.optim.SGD(p, 0.1, 0.9),
        lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.1),
    ):
        model = build()
        engine = start(model, optimizer=make(model.parameters()))
        train(engine, range(4))
        assert_same(model, reference(4, make))


def schedule_and_evaluation():
    warmup = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.011, "warmup_num_steps": 4}}
    engine = start(config=config(scheduler=warmup))
    for step in range(8):
        train(engine, [step])
        with torch.no_grad():
            for _ in range(RANK + step % 2):
                engine(batch(step)[RANK : RANK + 1])
    assert_same(engine.module, reference(8, rate=lambda update: 0.001 + 0.01 * math.log(max(update, 1), 4)))


def narrow():
    half = {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}
    for precision, tolerance in (({"bf16": {"enabled": True}}, 0.03), ({"fp16": half}, 0.01)):
        engine = start(config=config(**precision))
        while engine.global_steps - engine.skipped_steps < 1:
            train(engine, range(2))
        train(engine, range(2, 4))
        assert engine.module.table.weight.element_size() == 2
        assert (engine.skipped_steps > 0) == ("fp16" in precision)
        assert engine.global_steps - engine.skipped_steps == 2
        assert_same(engine.module, reference(4), tolerance)


def built_sharded():
    with deepspeed.zero.Init():
        model = build()
    assert model.table.weight.ds_tensor.numel() <= math.ceil(17 / SIZE) * 13
    assert type(build().table.weight) is nn.Parameter
    engine = start(model)
    train(engine, range(2))
    expected = reference(2)
    assert_same(model, expected)
    edited = [model.blocks[0].up.weight, model.blocks[0].down.bias]
    for modifier in (SIZE - 1, None):
        with deepspeed.zero.GatheredParameters(edited, modifier):
            for parameter in edited:
                parameter.data.add_(RANK + 1)
    for parameter in (expected.blocks[0].up.weight, expected.blocks[0].down.bias):
        parameter.data.add_(SIZE)
    assert_same(model, expected)
    twin = copy.deepcopy(model)
    train(engine, range(2, 4))
    assert_same(twin, expected)


def streamed():
    headrace.save(build(), FOLDER / f"start-{RANK}")
    with headrace.init_empty_weights():
        model = headrace.stream(Model(), FOLDER / f"start-{RANK}", budget="64KiB")
    engine = start(model)
    train(engine, range(2))
    assert_same(model, reference(2))


def on_disk(parameters="nvme", optimizer="nvme", stage=3, **more):
    settings = config(stage, **more)
    places = {"offload_param": parameters, "offload_optimizer": optimizer}
    settings["zero_optimization"] |= {k: {"device": v, "nvme_path": str(FOLDER / "disk")} for k, v in places.items()}
    settings["zero_optimization"]["budget"] = "128KiB"
    return settings


def offloaded():
    for places in (("nvme", "nvme"), ("nvme", "cpu"), ("cpu", "nvme"), ("none", "nvme", 2), ("none", "nvme", 0)):
        engine = start(build(reentrant=False), config=on_disk(*places))
        train(engine, range(6))
        assert_same(engine.module, reference(6))
        stats = headrace.stats(engine)
        assert 0 < stats.peak_bytes <= stats.budget_bytes == 128 << 10
        assert stats.bytes_written > 0
    assert list((FOLDER / "disk").iterdir()) == []

    engine = start(config=on_disk(bf16={"enabled": True}))
    train(engine, range(4))
    assert_same(engine.module, reference(4), 0.03)

    with deepspeed.zero.Init(config_dict_or_path=on_disk()):
        model = build()
    engine = start(model, config=on_disk(), optimizer=torch.optim.AdamW(model.parameters(), **ADAM))
    train(engine, range(2))
    engine.save_checkpoint(FOLDER / "offloaded")
    for settings in (on_disk(), config(0)):
        engine = start(Model(), config=settings)
        engine.load_checkpoint(FOLDER / "offloaded")
        train(engine, range(2, 6))
        assert_same(engine.module, reference(6))


def on_device():
    ways = [
        *({"config": config(stage)} for stage in (3, 1)),
        *({"config": on_disk("none", place)} for place in ("cpu", "nvme")),
        {"budget": "64KiB"},
        {"budget": "64KiB", "host_budget": "128KiB"},
    ]
    for index, arguments in enumerate(ways):
        engine = start(**arguments)
        assert {parameter.device for parameter in engine.parameters()} == {engine.device}
        assert (engine.device.type != "cpu", engine.device.index) == (True, RANK)
        masters = engine.optimizer.param_groups[0]["params"]
        assert (masters[0].device == engine.device) == (index < 2)
        if index:
            engine.load_checkpoint(FOLDER / "device")
        else:
            train(engine, range(2))
            engine.save_checkpoint(FOLDER / "device")
        train(engine, range(2, 6))
        assert_same(engine.module, reference(6), 1e-4)
    stats = headrace.stats(engine)
    assert stats.peak_bytes > 0
    assert stats.budget_bytes == 64 << 10
    assert 0 < stats.host_peak_bytes <= stats.host_budget_bytes == 128 << 10

    engine = start(config=config(bf16={"enabled": True}))
    train(engine, range(4))
    assert_same(engine.module, reference(4), 0.03)
    headrace.save(engine, FOLDER / "from-device")
    assert headrace.load_state_dict(FOLDER / "from-device")["gain"].item() == engine.module.gain.item()


def saving():
    engine = start()
    assert engine.load_checkpoint(FOLDER / "run") == (None, None)
    train(engine, range(2))
    engine.save_checkpoint(FOLDER / "run", client_state={"epoch": 7})
    headrace.save(engine, FOLDER / "whole")
    for name in ("pytorch_model.bin", "model.safetensors"):
        engine.save_16bit_model(FOLDER / "single", name)
    for path in ("whole", "single/pytorch_model.bin", "single/model.safetensors"):
        torch.testing.assert_close(
            headrace.load_state_dict(FOLDER / path), dict(reference(2).state_dict()), rtol=0, atol=2e-5
        )

    train(engine, range(2, 4))
    for tag in ("global_step1", "later"):
        with pytest.raises(headrace.HeadraceError, match="could not be loaded safely"):
            engine.save_checkpoint(FOLDER / "run", tag, {"bad": contextlib.nullcontext() if RANK == SIZE - 1 else 0})
    assert not (FOLDER / "run/later/manifest.json").exists()


def resuming():
    for stage in (3, 0):
        torch.manual_seed(5)
        engine = start(Model(), config=config(stage))
        assert engine.load_checkpoint(FOLDER / "run") == (str(FOLDER / "run/global_step1"), {"epoch": 7})
        train(engine, range(2, 6))
        assert engine.global_steps == 3
        assert_same(engine.module, reference(6))


def data():
    _, _, loader, _ = headrace.initialize(
        model=build(), config=config(train_batch_size=4 * SIZE), training_data=range(12)
    )
    epochs = [torch.cat(list(loader)) for _ in range(2)]
    everyones = torch.zeros(SIZE, len(epochs[0]), dtype=torch.int64)
    dist.all_gather(list(everyones), epochs[0])
    assert (loader.batch_size, sorted(everyones.flatten().tolist())) == (2, list(range(12)))
    assert not torch.equal(*epochs)


class Particular(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.masked = 0, nn.Parameter(torch.zeros(4))
        self.weight = weight = nn.Parameter(torch.zeros(6, 6))
        nn.init.ones_(weight)
        self.register_buffer("frequency", torch.tensor(0.123456), persistent=False)

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state

    def forward(self):
        return self.weight.sum() + self.masked.sum()


def habits_of_scripts():
    plain = {"optimizer": {"type": "SGD", "params": {"lr": 0.25}}, "gradient_clipping": 0}
    for stage, precision in ((3, {"fp16": {"enabled": True, "loss_scale": 8}}), (2, {"bf16": {"enabled": True}})):
        with deepspeed.zero.Init(enabled=stage == 3):
            model = Particular()
        model.masked.register_hook(torch.zeros_like)
        engine = start(model, config=config(stage, **plain | precision))
        with deepspeed.zero.GatheredParameters(model.masked, 0 if stage == 3 else None):
            model.masked.data.fill_(5)
        for _ in range(2):
            engine().backward()
            engine.step()
        with pytest.raises(ValueError, match=r"engine\.step"):
            engine.optimizer.step()
        model.count = 7
        engine.save_checkpoint(FOLDER / "habits")
        model.count = 0
        engine.load_checkpoint(FOLDER / "habits")
        with torch.no_grad():
            total = [engine().float() for _ in range(1 + RANK)][-1]
        deepspeed.comm.all_reduce(total)
        assert (total.item(), model.count, model.frequency.dtype) == (SIZE * (36 * 0.75 + 20), 7, torch.float32)


def plain_loop():
    """PyTorch's own loop and scheduler, on the engine's optimizer. The loop chooses when to update."""
    engine = start(config=config(gradient_accumulation_steps=5))
    optimizer = engine.sharded_optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(4):
        (engine(batch(step)[RANK::SIZE]) / 2).backward()
        if step % 2:
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(engine.module, reference(4, rate=lambda update: ADAM["lr"] / 2**update))
    assert engine.global_steps == 2


def tied_rows():
    """The rows of a tied table's look-ups, with a padding row, with no use of the head, and under a hook."""
    ids = torch.tensor([3, 0, 3, 9])
    for uses_head, is_hooked in ((True, False), (False, False), (True, True)):
        gradients = []
        for is_sharded in (True, False):
            model = build()
            model.table.padding_idx, weight = 0, model.table.weight
            engine = start(model, config=config(gradient_accumulation_steps=1)) if is_sharded else None
            if is_hooked:
                weight.register_hook(torch.square)
            x = model.table(ids) * model.table(ids.flip(0))
            loss = (model.head(x) if uses_head else x).square().sum()
            engine.backward(loss) if engine else loss.backward()
            gradients.append(deepspeed.utils.safe_get_full_grad(weight) if engine else weight.grad)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def hooks_that_are_gone():
    """A parameter that once had a hook still sends its gradient off as soon as it is made."""
    model = build()
    model.blocks[0].up.weight.register_post_accumulate_grad_hook(print).remove()
    engine = start(model)
    engine.backward(engine(batch(0)))
    assert model.blocks[0].up.weight.grad is None


def diverging():
    engine = start()
    with pytest.raises(headrace.HeadraceError, match=r"rank 0 is in save_checkpoint.*rank 1 is in step"):
        engine.save_checkpoint(FOLDER) if RANK == 0 else [engine.step(), engine.step()]


def stuck():
    engine = start()
    time.sleep(600 * RANK)
    train(engine, range(2))


def loopback_only():
    start()
    own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    addresses = {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    assert addresses == {"0100007F"}
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"


def run(cases):
    for case in sys.argv[2:]:
        cases[case]()
        print(f"rank {RANK} passed {case}", flush=True)


if __name__ == "__main__":
    run(globals())
