"""ggml's own one-row products, on as much memory and in panels as large as those of native/kernel_speed.cpp."""

import ctypes
import itertools
import logging
import mmap
import statistics
import time
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from benchmarks.llama_cpp_model import advise, threads

BYTES, PANEL_BYTES, COLUMNS = 1 << 30, 4 << 20, 2048


class ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("allocates_no_data", c_bool))


# The result's type, then the arguments'.
SIGNATURES = {
    "init": (c_void_p, ContextOptions),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "set_f32": (c_void_p, c_void_p, ctypes.c_float),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_reg_get_proc_address": (ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p), c_void_p, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_get_base": (c_void_p, c_void_p),
    "backend_buffer_get_size": (c_size_t, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_char_p, c_size_t, c_size_t),
}


class Ggml:
    def __init__(self):
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        library = ctypes.CDLL(str(Path(llama_cpp.__file__).with_name("lib") / "libggml-cpu.so"))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.device = self.backend_reg_dev_get(self.backend_cpu_reg(), 0)

    def buffer_types(self):
        """Weights as a file has them, and in each order that this build can repack them into."""
        extras = self.backend_reg_get_proc_address(self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        return [self.backend_cpu_buffer_type(), *itertools.takewhile(bool, extras(self.device))]


def speed_in(ggml, buffer_type, block_type):
    """Zero if that kind of buffer does not take the type."""
    import gguf

    values, block_bytes = gguf.GGML_QUANT_SIZES[block_type]
    row_bytes = COLUMNS // values * block_bytes
    rows = PANEL_BYTES // row_bytes // 64 * 64
    weights, work = ggml.init(ContextOptions(1 << 20, None, True)), ggml.init(ContextOptions(64 << 20, None, False))
    panels = [ggml.new_tensor_2d(weights, block_type, COLUMNS, rows) for _ in range(BYTES // (rows * row_bytes))]
    buffer = ggml.backend_alloc_ctx_tensors_from_buft(weights, buffer_type)
    try:
        x = ggml.set_f32(ggml.new_tensor_2d(work, gguf.GGMLQuantizationType.F32, COLUMNS, 1), 1)
        products = [ggml.mul_mat(work, panel, x) for panel in panels]
        if not ggml.backend_dev_supports_op(ggml.device, products[0]):
            return 0
        first_page = ggml.backend_buffer_get_base(buffer) // mmap.PAGESIZE * mmap.PAGESIZE
        advise(first_page, ggml.backend_buffer_get_size(buffer), mmap.MADV_HUGEPAGE)
        graph, contents = ggml.new_graph(work), b"\x3c" * (rows * row_bytes)
        for panel, product in zip(panels, products, strict=True):
            ggml.backend_tensor_set(panel, contents, 0, len(contents))
            ggml.build_forward_expand(graph, product)
        seconds = []
        for _ in range(15):
            start = time.perf_counter()
            if ggml.graph_compute_with_ctx(work, graph, threads()) != 0:
                raise RuntimeError(f"ggml could not multiply by {block_type.name}.")
            seconds.append(time.perf_counter() - start)
        return len(panels) * len(contents) / statistics.median(seconds)
    finally:
        ggml.backend_buffer_free(buffer)


def best_speed(type_name):
    """Bytes a second."""
    import gguf

    ggml = Ggml()
    return max(speed_in(ggml, each, gguf.GGMLQuantizationType[type_name]) for each in ggml.buffer_types())
