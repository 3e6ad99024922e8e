"""llama.cpp through its C interface, called as a transformers model is, so that the same code times both."""

import ctypes
import logging
import mmap
import os
from pathlib import Path
from types import SimpleNamespace

CONTEXT = 512


def threads():
    import torch

    return torch.get_num_threads()


class LlamaCpp:
    """With `repack`, it copies the weights into the order that its fastest kernels want. Otherwise it maps the file."""

    def __init__(self, path, repack=True, flash_attention=True, context=CONTEXT):
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts, loading.load_mode = repack, llama_cpp.LLAMA_LOAD_MODE_MMAP
        self.path = Path(path).resolve()
        self.model = llama_cpp.llama_model_load_from_file(bytes(self.path), loading)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}. Delete its folder, and the suite will make it again.")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = context, context, CONTEXT
        options.n_threads = options.n_threads_batch = threads()
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.batch = llama_cpp.llama_batch_init(context, 0, 1)
        vocabulary = llama_cpp.llama_model_get_vocab(self.model)
        self.config = SimpleNamespace(vocab_size=llama_cpp.llama_vocab_n_tokens(vocabulary))

    def __call__(self, ids, past_key_values=0, use_cache=True, logits_to_keep=0):
        """`past_key_values` is how many of the tokens so far stay. The logits last until the next call."""
        import llama_cpp
        import numpy
        import torch

        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, past_key_values, -1)
        batch, count = self.batch, ids.shape[1]
        kept = logits_to_keep or count
        batch.n_tokens = count
        for index, token in enumerate(ids[0].tolist()):
            batch.token[index], batch.pos[index] = token, past_key_values + index
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, 0, index >= count - kept
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError(f"llama.cpp could not decode {count} tokens after {past_key_values}.")
        logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (1, kept, self.config.vocab_size))
        return SimpleNamespace(logits=torch.from_numpy(logits), past_key_values=past_key_values + count)

    def close(self):
        import llama_cpp

        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def keep_only(self, kept_bytes):
        """Drops the rest of the mapped file from memory. A real page cache of that size would lose all of the file."""
        kept_bytes, dropped = kept_bytes + -kept_bytes % mmap.PAGESIZE, 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.endswith(str(self.path)):
                addresses, _, offset = line.split()[:3]
                start, end = (int(address, 16) for address in addresses.split("-"))
                start += max(0, kept_bytes - int(offset, 16))
                if start < end:
                    advise(start, end - start, mmap.MADV_DONTNEED)
                    dropped += end - start
        if dropped == 0:
            raise RuntimeError(f"llama.cpp has not mapped {self.path} beyond {kept_bytes} bytes.")
        with open(self.path, "rb") as file:
            os.posix_fadvise(file.fileno(), kept_bytes, 0, os.POSIX_FADV_DONTNEED)


def advise(address, size, advice):
    if ctypes.CDLL(None, use_errno=True).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice) != 0:
        raise OSError(ctypes.get_errno(), "madvise failed")


def instruction_sets():
    import llama_cpp

    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode().removeprefix("CPU : ").split("|")
    return [feature.split("=")[0].strip() for feature in features if "= 1" in feature]
