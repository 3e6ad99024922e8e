import functools

import pytest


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
