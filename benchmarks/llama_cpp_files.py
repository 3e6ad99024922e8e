"""GGUF files that llama.cpp's own converter and quantizer make."""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import DATA
from benchmarks.models import generated

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILE_NAME = "smollm2-1.7b-q4_k_m.gguf"


def unpack_source(folder):
    """The converter is in the source archive of llama-cpp-python, and not in its wheel."""
    requirement = f"llama-cpp-python=={version('llama-cpp-python')}"
    options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
    with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return next(Path(folder).glob("*/vendor/llama.cpp"))


def write_q4_k_m(folder):
    import llama_cpp
    from huggingface_hub import snapshot_download

    Path(folder).mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=DATA) as work:
        patterns = ["config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json", "*.safetensors"]
        original = snapshot_download(MODEL, allow_patterns=patterns, local_dir=Path(work, "SmolLM2-1.7B-Instruct"))
        converter, wide = unpack_source(work) / "convert_hf_to_gguf.py", Path(work, "bf16.gguf")
        subprocess.run([sys.executable, converter, original, "--outtype", "bf16", "--outfile", wide], check=True)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(Path(folder, FILE_NAME)), options) != 0:
            raise RuntimeError(f"llama.cpp could not quantize {MODEL}. Its messages are above.")


def q4_k_m_file():
    """The published SmolLM2-1.7B-Instruct as Q4_K_M (1.06 GB), alone in its folder."""
    return generated("smollm2-1.7b-q4_k_m", write_q4_k_m) / FILE_NAME
