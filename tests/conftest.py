import functools
import os
import sys

import pytest

# An accelerator would be the default device. Only `make test-gpu` wants that.
if os.environ.get("HEADRACE_TEST_DEVICE") != "real":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# On some processors, importing bitsandbytes fetches a kernel from the Hub. This sends it to a folder that has none.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.path.dirname(__file__)}"

# TRL's trainers would report their use to the Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def no_process_group_outlasts_its_test():
    yield
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


@functools.cache
def hub_problem():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except Exception as error:
        return f"the Hub cannot be reached ({type(error).__name__})"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and hub_problem():
        pytest.skip(hub_problem())
