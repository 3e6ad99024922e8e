"""GGUF files of any size with random Q4_K weights, written a few megabytes at a time."""

import dataclasses
import math
import os

BLOCK_VALUES, BLOCK_BYTES = 256, 144
CHUNK_BLOCKS = 1 << 17
# Each of a block's eight groups has this scale and this minimum. Its codes are uniform, from 0 to 15.
GROUP_SCALE, CODE_MEAN, CODE_DEVIATION = 8, 7.5, math.sqrt((16**2 - 1) / 12)
HEAD_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0

    def tensors(self):
        """Each tensor's name and sizes, in the order of their use."""
        yield "token_embd", (self.vocabulary, self.width)
        queries, keys = self.heads * HEAD_WIDTH, self.key_heads * HEAD_WIDTH
        layer = {"attn_norm": (self.width,), "attn_q": (queries, self.width), "attn_k": (keys, self.width)}
        layer |= {"attn_v": (keys, self.width), "attn_output": (self.width, queries), "ffn_norm": (self.width,)}
        inner = (self.inner_width, self.width)
        feed_forward = {"ffn_gate": inner, "ffn_up": inner, "ffn_down": inner[::-1]}
        if self.experts:
            layer |= {"attn_q_norm": (HEAD_WIDTH,), "attn_k_norm": (HEAD_WIDTH,)}
            layer |= {"ffn_gate_inp": (self.experts, self.width)}
            feed_forward = {f"{name}_exps": (self.experts, *sizes) for name, sizes in feed_forward.items()}
        for number in range(self.layers):
            yield from ((f"blk.{number}.{name}", sizes) for name, sizes in (layer | feed_forward).items())
        yield "output_norm", (self.width,)
        yield "output", (self.vocabulary, self.width)

    def parameters(self):
        return sum(math.prod(sizes) for _, sizes in self.tensors())

    def bytes(self):
        return sum(stored_bytes(name, sizes) for name, sizes in self.tensors())


def is_quantized(name, sizes):
    return len(sizes) > 1 and not name.endswith("gate_inp")


def stored_bytes(name, sizes):
    return math.prod(sizes) // BLOCK_VALUES * BLOCK_BYTES if is_quantized(name, sizes) else 4 * math.prod(sizes)


def write_header(path, shape):
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, shape.family)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(HEAD_WIDTH)
    writer.add_value_length(HEAD_WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000.0)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.inner_width)
    for name, sizes in shape.tensors():
        kind = gguf.GGMLQuantizationType.Q4_K if is_quantized(name, sizes) else gguf.GGMLQuantizationType.F32
        writer.add_tensor_info(f"{name}.weight", sizes, numpy.dtype("float32"), stored_bytes(name, sizes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return writer.data_alignment


def random_blocks(random, count, deviation):
    """Their values have a mean of zero."""
    import numpy

    blocks = random.bit_generator.random_raw(count * BLOCK_BYTES // 8).view(numpy.uint8).reshape(count, BLOCK_BYTES)
    unit = deviation / (GROUP_SCALE * CODE_DEVIATION)
    blocks[:, :4] = numpy.array([unit, CODE_MEAN * unit], numpy.float16).view(numpy.uint8)
    blocks[:, 4:16] = [GROUP_SCALE] * 8 + [GROUP_SCALE * 0x11] * 4
    return blocks


def write(path, shape):
    """Each product keeps the variance of its inputs, so the logits depend on every layer and overflow nowhere."""
    import numpy

    alignment, random = write_header(path, shape), numpy.random.default_rng(0)
    with open(path, "ab") as file:
        for name, sizes in shape.tensors():
            file.write(bytes(-file.tell() % alignment))
            deviation = 1 if name == "token_embd" else sizes[-1] ** -0.5
            if not is_quantized(name, sizes):
                values = numpy.ones(sizes) if len(sizes) == 1 else random.normal(0, deviation, sizes)
                file.write(values.astype(numpy.float32))
                continue
            for left in range(math.prod(sizes) // BLOCK_VALUES, 0, -CHUNK_BLOCKS):
                file.write(random_blocks(random, min(left, CHUNK_BLOCKS), deviation))
            file.flush()
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
