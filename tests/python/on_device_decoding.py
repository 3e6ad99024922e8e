"""Every quantized format, decoded on an accelerator from random bytes. It runs wherever on_device.py does.

The reference is the host's decoder, which shares no arithmetic with the device's and is itself checked against each
format's maker.
"""

import math

import pytest
import torch

from headrace._native import buffer, engine, engine_dtype
from headrace.origins import Origin, extent_in_memory
from headrace.streaming.pipeline import Pipeline
from headrace.streaming.torch_device import is_nvidia
from support.accelerator import DEVICE, needs_accelerator
from support.models import assert_agrees, own_functions_called

pytestmark = needs_accelerator

# A block's values and bytes.
BLOCKS = {"Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34), "Q2_K": (256, 84)}
BLOCKS |= {"Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210), "IQ4_NL": (32, 18)}
BLOCKS |= {"IQ4_XS": (256, 136), "MXFP4": (32, 17), "bfloat16": (1, 2)}
SCALE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1}
GROUPED = [
    *("8-bit E4M3 48 x 48 F32", "8-bit E5M2 all x all BF16", "8-bit E4M3 1 x 32 F8_E8M0", "8-bit INT 1 x 1 F16"),
    *("8-bit INT 1 x all F32 over-127", "8-bit INT 4 x 64 BF16 zeros", "4-bit NF4 1 x 64 F32", "4-bit FP4 1 x 64 F32"),
    *(f"{bits}-bit UINT 1 x 64 BF16" for bits in range(2, 9)),
    *(f"{bits}-bit UINT 1 x 64 F16 packed-zeros" for bits in (2, 4, 8)),
    *("4-bit UINT 1 x all F16 packed-zeros scattered 4", "4-bit E2M1-down 32 x 1 F8_E8M0"),
    *("4-bit E2M1 1 x 16 F8_E4M3 multiplied", "4-bit E2M1 1 x 16 F8_E4M3 divided"),
]
TRANSPOSED = [
    *(f"{bits}-bit {packing} 64 F16" for bits in (2, 3, 4, 8) for packing in ("GPTQ", "GPTQv2")),
    *("4-bit GPTQ all F16 scattered 3", "4-bit GPTQ 24 F32 ragged", "4-bit AWQ 64 BF16", "4-bit AWQ all F16 ragged"),
    "4-bit GPTQ all F16 scattered 3 beside 4-bit GPTQ 64 F16",
]
REORDERED = ["Q4_K paired in heads of 16", "bfloat16 paired in heads of 8", "Q6_K alternating with MXFP4"]
NAMES = [*list(BLOCKS)[:-1], *GROUPED, *TRANSPOSED, *REORDERED]


def count_of(size, group):
    return 1 if group == "all" else math.ceil(size / int(group))


def planes_of(name, rows, columns):
    """The tensors that a checkpoint would have, as bytes."""
    words = name.split()
    scattered = int(words[words.index("scattered") + 1]) if "scattered" in words else 0

    def noise(*sizes):
        return torch.randint(256, (int(math.prod(sizes)),), dtype=torch.uint8)

    def groups(size):
        return [torch.randint(scattered, (size,), dtype=torch.int32).view(torch.uint8)] if scattered else []

    if "beside" in words:
        return [plane for half in name.split(" beside ") for plane in planes_of(half, rows, columns // 2)]
    if "alternating" in words:
        return [plane for half in name.split(" alternating with ") for plane in planes_of(half, rows // 2, columns)]
    if words[0] in BLOCKS:
        return [noise(rows, columns // BLOCKS[words[0]][0], BLOCKS[words[0]][1])]
    bits = int(name[0])
    if "x" not in words:
        down = scattered or count_of(rows, words[2])
        scales, zeros = noise(down, columns, SCALE_BYTES[words[3]]), noise(down, columns * bits / 8)
        return [noise(rows, columns * bits / 8), scales, zeros, *groups(rows)]
    down, across = count_of(rows, words[2]), scattered or count_of(columns, words[4])
    unit = math.lcm(bits, 32 if words[1] == "UINT" else 8)
    planes = [noise(rows, math.ceil(columns * bits / unit) * unit / 8), noise(down, across, SCALE_BYTES[words[5]])]
    planes += [noise(down, across)] if "zeros" in words else []
    planes += [noise(math.ceil(rows * bits / 32), across, 4)] if "packed-zeros" in words else []
    return planes + ([noise(4)] if words[-1] in ("multiplied", "divided") else []) + groups(columns)


def weight_of(store, parts, columns, folder=None):
    """`parts` pairs formats' names with numbers of rows. They rest in files if there is a folder, or else in memory."""

    def extent(plane):
        if folder is None:
            return extent_in_memory(plane)
        path = folder / str(len(list(folder.iterdir())))
        path.write_bytes(b"odd" + plane.numpy().tobytes())
        return engine.file_extent(engine.File.open(path), 3, len(plane))

    torch.manual_seed(0)
    planes = [planes_of(name, rows, columns) for name, rows in parts]
    record = [
        engine.StoredRows(engine.StorageFormat.named(name), rows, list(map(extent, own)))
        for (name, rows), own in zip(parts, planes, strict=True)
    ]
    shape = (sum(rows for _, rows in parts), columns)
    layout = engine.WeightLayout("w", shape, record[0].format, engine.WeightUse.product, engine.DType.float32)
    return store.add(layout, record), sum(len(plane) for own in planes for plane in own)


def assert_decodes(pipeline, weight, first_row, end_row, dtype):
    columns = weight.layout.shape[1]
    first, expected = first_row * columns, torch.empty((end_row - first_row) * columns, dtype=dtype)
    weight.read(first, buffer(expected), engine_dtype(dtype), 1)
    values = pipeline.with_leases([(weight, engine_dtype(dtype), first, len(expected), False)], lambda x: x[0].cpu())
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


def crowded(budget, store):
    """A pipeline that has no room to keep weights widened, and the weight that sees to that."""
    pipeline, (filler, _) = Pipeline(DEVICE, budget), weight_of(store, [("bfloat16", budget // 512)], 256)
    pipeline.store.add(filler)
    return pipeline, filler


@pytest.mark.parametrize("name", NAMES)
def test_a_format_crosses_packed_and_gives_the_hosts_bits(name, tmp_path):
    """Each of two parts has its own grids, and is cut differently into panels and into pieces."""
    columns = 210 if name in GROUPED else 256
    rows = (168, 88) if "ragged" in name else (166, 90) if name in GROUPED else (160, 96)
    store = engine.WeightStore(400_000)
    weight, stored_bytes = weight_of(store, [(name, each) for each in rows], columns, tmp_path)
    pipeline, _filler = crowded(3_000_000, store)
    assert_decodes(pipeline, weight, 0, 256, torch.float32)
    assert stored_bytes <= pipeline.store.stats().bytes_copied < 1.1 * stored_bytes
    assert_decodes(pipeline, weight, 37, 203, torch.bfloat16)
    assert_decodes(pipeline, weight, 255, 256, torch.float16)


@pytest.mark.skipif(DEVICE is None or not is_nvidia(DEVICE), reason="only NVIDIA's devices have fused kernels")
@pytest.mark.parametrize("name", NAMES)
def test_rows_that_come_often_are_decoded_by_one_kernel_to_the_hosts_bits(name):
    store = engine.WeightStore(1 << 20)
    weight, _ = weight_of(store, [(name, 192)], 210 if name in GROUPED else 256)
    pipeline, _filler = crowded(8_000_000, store)
    for case in ((0, 192, torch.float32), (64, 128, torch.bfloat16), (37, 40, torch.float16)):
        for _ in range(8):
            _, entered = own_functions_called(lambda case=case: assert_decodes(pipeline, weight, *case))
        assert "start_steps" not in entered or (case[2] is torch.bfloat16 and torch.cuda.get_device_capability() < (8,))


@pytest.mark.parametrize("budget", [100_000, 400_000, 1_200_000])
@pytest.mark.parametrize("name", ["4-bit NF4 1 x 64 F32", "4-bit GPTQ all F16 scattered 3", REORDERED[0]])
def test_small_budgets_decode_in_steps_or_on_the_host(name, budget):
    store = engine.WeightStore(200_000)
    weight, _ = weight_of(store, [(name, 96), ("bfloat16", 8), ("Q6_K", 24), (name, 64)], 256)
    pipeline, _filler = crowded(budget, store)
    for first in range(0, 192, 64):
        assert_decodes(pipeline, weight, first, first + 64, torch.float32)


@pytest.mark.parametrize("name", ["Q8_0", "8-bit GPTQ 64 F16"])
def test_a_lease_of_nearly_all_the_budget_takes_its_pieces_in_parts(name):
    store = engine.WeightStore(1 << 20)
    weight, _ = weight_of(store, [(name, 7296)], 256)
    assert_decodes(Pipeline(DEVICE, 7_740_000), weight, 0, 7296, torch.float32)


@pytest.mark.parametrize("out_in", [True, False])
def test_products_decode_inside_the_budget(out_in):
    store, values = engine.WeightStore(1 << 20), torch.randn(1024, 1024)
    layout = engine.WeightLayout(
        "w", values.shape, engine.StorageFormat.named("Q4_K"), engine.WeightUse.product, engine.DType.float32
    )
    weight, _ = store.add_converted(layout, Origin.of_tensor(values).open(), 1)
    weight.read(0, buffer(values), engine.DType.float32, 1)
    pipeline, x = Pipeline(DEVICE, 500_000), torch.randn(2, 1024)
    view, there = engine.View((1024, 1024), (1, 1024) if out_in else (1024, 1), 0), x.to(DEVICE)
    there @ there.T  # The BLAS takes its workspace.
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    y = pipeline.multiply(weight, view, there, 1024, None)
    assert torch.accelerator.max_memory_allocated() - before < 500_000 + 30_000
    assert_agrees(y.cpu(), x @ (values.T if out_in else values), 2e-3)
    assert pipeline.store.stats().bytes_copied == 1024 * 4 * 144
