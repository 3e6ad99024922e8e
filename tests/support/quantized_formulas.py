"""Writers of the layouts whose makers' libraries are too heavy to install for the tests.

Tests check them against the files in recorded_layouts, which those libraries wrote. Each takes a matrix of [outputs,
inputs], and returns the tensors of a layer, by the last part of their names, and the float32 values that they hold.
"""

import json

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def packed_words(codes, bits):
    """Each row of unsigned codes as a stream of bits in int32 words, lowest first."""
    per_run = 32 if 32 % bits else 32 // bits
    runs = codes.to(torch.int32).unflatten(-1, (-1, per_run))
    words = torch.zeros(*runs.shape[:-1], per_run * bits // 32, dtype=torch.int32)
    for index in range(per_run):
        word, shift = divmod(index * bits, 32)
        words[..., word] |= runs[..., index] << shift
        if shift + bits > 32:
            words[..., word + 1] |= runs[..., index] >> (32 - shift)
    return words.flatten(-2)


def integer_groups(matrix, bits, groups, symmetric, scale_dtype):
    """Codes, scales and zeros of [outputs, groups], and values. `groups` has each input's group."""
    matrix, top, index = matrix.float(), 2**bits - 1, groups.expand(matrix.shape)
    start = torch.zeros(len(matrix), int(groups.max()) + 1)
    low, high = (start.scatter_reduce(1, index, matrix, extreme) for extreme in ("amin", "amax"))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-5).to(scale_dtype)
    zeros = start + 2 ** (bits - 1) if symmetric else (-low / scales).round().clamp(0, top)
    each_scale, each_zero = scales.float().gather(1, index), zeros.gather(1, index)
    codes = ((matrix / each_scale).round() + each_zero).clamp(0, top)
    return codes, scales, zeros, (codes - each_zero) * each_scale


def groups_of(inputs, group_size, act_order=False):
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    return groups[(torch.arange(inputs) * 37 % 101).argsort(stable=True)] if act_order else groups


def gptq(matrix, bits=4, group_size=32, symmetric=True, act_order=False, version=1, scale_dtype=torch.float16):
    groups = groups_of(matrix.shape[1], group_size, act_order)
    codes, scales, zeros, values = integer_groups(matrix, bits, groups, symmetric, scale_dtype)
    qzeros = packed_words(zeros.T, bits)
    if version == 1 and bits == 3:
        qzeros = packed_words((zeros.T - 1) % 8, bits)
    elif version == 1:
        # One is taken from all of a word's fields in one subtraction, so a zero of 0 borrows from its neighbour.
        qzeros -= packed_words(torch.ones_like(zeros.T), bits)
    qweight = packed_words(codes, bits).T
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.to(torch.int32)}, values


def awq(matrix, group_size=32, scale_dtype=torch.float16):
    def packed(codes):
        return packed_words(codes.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    codes, scales, zeros, values = integer_groups(matrix, 4, groups_of(matrix.shape[1], group_size), False, scale_dtype)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def scaled_float8(matrix, scale_name="weight_scale", by_row=False, dtype=torch.float8_e4m3fn, label=None):
    """With one scale, or one for each row. `label` is a dtype that the file gives the codes in place of their own."""
    matrix, top = matrix.float(), torch.finfo(dtype).max
    scale = (matrix.abs().amax(1, keepdim=True) if by_row else matrix.abs().max()) / top
    codes = (matrix / scale).clamp(-top, top).to(dtype)
    return {"weight": codes.view(label or dtype), scale_name: scale}, codes.float() * scale


def comfy_marked(matrix):
    tensors, values = scaled_float8(matrix)
    marking = json.dumps({"format": "float8_e4m3fn"}).encode()
    return tensors | {"comfy_quant": torch.tensor(list(marking), dtype=torch.uint8)}, values


def _nearest_e2m1(scaled):
    sizes = torch.bucketize(scaled.abs(), (E2M1[:7] + E2M1[1:8]) / 2)
    return sizes + 8 * (scaled < 0)


def _pairs(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def mxfp4(matrix):
    """Bytes of [..., groups, 16] and exponents of [..., groups]. Their values come from transformers."""
    blocks = matrix.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1).clamp(min=1e-30) / 6).log2().ceil()
    return _pairs(_nearest_e2m1(blocks / exponents.exp2()[..., None])), (exponents + 127).to(torch.uint8)


def modelopt_nvfp4(matrix):
    blocks = matrix.float().unflatten(-1, (-1, 16))
    factor = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / (6 * factor)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    each_scale = (scales.float() * factor)[..., None]
    codes = _nearest_e2m1(blocks / each_scale)
    tensors = {"weight": _pairs(codes).flatten(1), "weight_scale": scales, "weight_scale_2": factor}
    return tensors, (E2M1[codes] * each_scale).flatten(1)
