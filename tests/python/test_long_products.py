"""Products with many rows, which go to PyTorch's BLAS where that is faster than the engine's kernels."""

import copy
import functools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

import headrace
from support.generating import byte_tokenizer
from support.models import PROGRAM, own_functions_called

HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def error(values, reference):
    return float((values.double() - reference).norm() / reference.norm())


def output_and_gradient(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(torch.ones_like(y))
    return y.detach(), x.grad


@pytest.mark.parametrize("build", [functools.partial(nn.Linear, 600, 1500), functools.partial(Conv1D, 600, 1500)])
@pytest.mark.parametrize("budget", ["1MB", "20MB", "200MB"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_bfloat16_is_about_as_accurate_as_plain_pytorch_in_both_passes(build, budget, stored):
    plain = build().bfloat16().requires_grad_(False)
    plain.bias.normal_()
    x = torch.randn(2, 150, 600 if isinstance(plain, nn.Linear) else 1500).bfloat16()
    ours = headrace.stream(copy.deepcopy(plain).to(stored), budget=budget, dtype="bfloat16")
    results, called = own_functions_called(lambda: output_and_gradient(ours, x))
    references = (output_and_gradient(*each) for each in ((plain, x), (copy.deepcopy(plain).double(), x.double())))
    for mine, theirs, exact in zip(results, *references, strict=True):
        assert error(mine, exact) < 2 * error(theirs, exact)
    if HAS_BFLOAT16:  # The panels of the smallest budget are not worth a call.
        assert ("write_bfloat16" in called) == (budget != "1MB")


@pytest.mark.parametrize("tokens", [8, 45, 700])
@pytest.mark.parametrize("budget", ["3MB", "200MB"])
def test_widths_that_fill_amx_tiles_give_the_exact_product_rounded_once(tokens, budget):
    plain, x = nn.Linear(1024, 2500).bfloat16().requires_grad_(False), torch.randn(tokens, 1024).bfloat16()
    ours = headrace.stream(copy.deepcopy(plain), budget=budget, dtype="bfloat16")
    torch.testing.assert_close(ours(x).double(), plain.double()(x.double()), rtol=2**-7, atol=1e-4)


def test_threads_that_multiply_at_once_get_their_own_results():
    plain = nn.Linear(1024, 3000).bfloat16().requires_grad_(False)
    ours = headrace.stream(copy.deepcopy(plain).float(), budget="40MB", dtype="bfloat16")
    inputs = [torch.randn(200 + each, 1024).bfloat16() for each in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(ours, inputs), strict=True):
            assert error(y, plain(x).double()) < 0.005


@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor has no AVX-512 bf16")
def test_only_long_products_go_to_the_blas_and_only_while_onednn_is_on(monkeypatch):
    # On AMX the engine itself would take a multiple of 32 inputs.
    layer = headrace.stream(nn.Linear(1000, 1024).bfloat16(), budget="200MB", dtype="bfloat16")

    def uses_blas(rows):
        with torch.no_grad():
            return "write_bfloat16" in own_functions_called(lambda: layer(torch.ones(rows, 1000).bfloat16()))[1]

    assert uses_blas(64)
    assert not uses_blas(4)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not uses_blas(64)


@pytest.mark.exhaustive
@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor has no AVX-512 bf16")
def test_the_commands_memory_does_not_grow_with_each_new_length_of_prompt(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1536, "max_position_embeddings": 4096}
    LlamaForCausalLM(LlamaConfig(vocab_size=300, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    def peak_megabytes(lengths):
        # No two begin alike, or the KV cache would hold a part of each.
        typed = "".join(f"/clear\n{number:x<{length}}\n" for number, length in enumerate(lengths)) + "/speed\n"
        command = [PROGRAM, "chat", tmp_path, "--dtype", "bf16", "--budget", "200MB", "--max-new-tokens", "1"]
        done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
        number, unit = re.search(r"process: ([\d.]+) (\w+)", done.stdout + done.stderr).groups()
        return float(number) * {"MB": 1, "GB": 1000}[unit]

    assert peak_megabytes(range(64, 264)) < peak_megabytes([264] * 200) + 100
