"""Writes and reads GGUF files with the `gguf` package, which shares no code with the engine."""

import dataclasses
import math
from pathlib import Path

import gguf
import numpy as np

PLAIN_TYPES = ("F32", "F16", "BF16")
BLOCK_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
)

# For the types that `gguf` cannot quantize: where a block's fp16 scale lies, and, if a scale of minimums follows it,
# the ratio between the two that centres the values on zero.
_SCALES = {
    "Q2_K": (80, 1.5),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
}


@dataclasses.dataclass
class Encoded:
    """A tensor as a file holds it. `data` has the tensor's shape, but for its last axis, which counts bytes."""

    type: str
    data: np.ndarray

    def values(self):
        return gguf.quants.dequantize(self.data, gguf.GGMLQuantizationType[self.type]).astype(np.float32)


def block_length(type):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]


def random_blocks(shape, type, deviation=1.0, seed=0):
    """Random bytes, with scales that give the values about this standard deviation."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    random, (offset, ratio) = np.random.default_rng(seed), _SCALES[type]
    blocks = random.integers(0, 256, (math.prod(shape) // length, size), dtype=np.uint8)

    def set_scales(scales):
        fields = np.stack([scales] if ratio is None else [scales, ratio * scales], axis=1)
        blocks[:, offset : offset + 2 * fields.shape[1]] = fields.astype("<f2").view(np.uint8)

    set_scales(np.ones(len(blocks)))
    set_scales(random.uniform(0.5, 1.5, len(blocks)) * deviation / Encoded(type, blocks[:256]).values().std())
    return Encoded(type, blocks.reshape(*shape[:-1], -1))


def encode(values, type, seed=0):
    """A type that `gguf` cannot quantize keeps only the shape and the spread of `values`."""
    values = np.ascontiguousarray(values, dtype=np.float32)
    if type in _SCALES:
        return random_blocks(values.shape, type, values.std(), seed)
    return Encoded(type, gguf.quants.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8))


def _value_type(value):
    kinds = gguf.GGUFValueType
    if isinstance(value, np.generic):
        return kinds[value.dtype.name.upper()]
    if isinstance(value, bytes):
        return kinds.ARRAY
    return kinds.UINT32 if type(value) is int and value >= 0 else kinds.get_type(value)


def write(path, architecture, metadata=None, tensors=None, parts=1, alignment=None):
    """Returns the file's path, or its first part's.

    In `metadata`, an int is a u32, a float an f32, and a list of ints an array of i32; bytes are an array of u8, and a
    NumPy scalar keeps its type. A tensor is an `Encoded` or a NumPy array.
    """
    path, tensors = Path(path), tensors or {}
    per_part = math.ceil(len(tensors) / parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_part)
    if alignment is not None:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value.item() if isinstance(value, np.generic) else value, _value_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, Encoded):
            writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
        else:
            writer.add_tensor(name, tensor)
    paths = writer.format_shard_names(path)
    assert len(paths) == parts, f"{len(tensors)} tensors do not divide into {parts} parts"
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths[0]


def read_metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
