"""Device maps, against accelerate's, and `headrace plan`."""

import json
import logging
import os
import random
import warnings

import accelerate.utils.modeling as theirs
import pytest
import torch
from torch import nn

import headrace
from headrace.compat.accelerate.utils import modeling as ours
from support.models import run_program, tokens, transformers_model


class Block(nn.Module):
    pass


def random_tree(rng):
    """Names are such that none ends another, and only leaves have buffers: there the two planners differ on purpose."""
    names, leaves = (f"n{number:03}" for number in range(999)), []

    def grow(depth):
        module = rng.choice([Block, nn.Module])()
        children = 0 if depth == 0 else rng.choice([0, 1, 2, 3, 4] if depth < 3 else [2, 3, 5])
        for _ in range(rng.choice([0, 0, 1] if children else [0, 1, 1, 2])):
            dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.int64])
            module.register_parameter(next(names), nn.Parameter(torch.empty(rng.randint(1, 50), dtype=dtype), False))
            leaves.append(module)
        if not children and rng.random() < 0.3:
            module.register_buffer(
                next(names), torch.empty(rng.randint(1, 30), dtype=rng.choice([torch.float32, torch.bool]))
            )
        for _ in range(children):
            module.add_module(next(names), grow(depth - 1))
        return module

    root = grow(3)
    if len(set(leaves)) > 1 and rng.random() < 0.5:
        source, target = rng.sample(list(dict.fromkeys(leaves)), 2)
        target.register_parameter(next(names), next(source.parameters(recurse=False)))
    return root


def outcome(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments, **options), any("offload_buffers" in str(each.message) for each in caught)


def test_random_trees_get_the_maps_that_accelerate_gives(monkeypatch):
    monkeypatch.setattr(logging.getLogger(theirs.__name__), "disabled", True)
    count, compared = 5000 if os.getenv("HEADRACE_EXHAUSTIVE") else 400, 0
    for seed in range(count):
        rng = random.Random(seed)
        model, sizing = random_tree(rng), {"dtype": rng.choice([None, None, "float16"])}
        sizes = theirs.compute_module_sizes(model, **sizing)
        assert ours.compute_module_sizes(model, **sizing) == sizes, seed
        assert ours.find_tied_parameters(model) == theirs.find_tied_parameters(model), seed
        sizing["no_split_module_classes"] = rng.choice([[], ["Block"]])
        devices = rng.choice([["cpu"], [0, "cpu"], [1, 0], [0, 1, 2, "cpu"]])
        budgets = {device: rng.randint(1, int(sizes[""]) + 1) for device in devices}
        for low_zero in (False, True):
            expected = theirs.get_balanced_memory(model, dict(budgets), low_zero=low_zero, **sizing)
            assert ours.get_balanced_memory(model, budgets, low_zero=low_zero, **sizing) == expected, seed
        options = sizing | {"clean_result": rng.random() < 0.5, "fallback_allocation": rng.random() < 0.3}
        actual = outcome(ours.infer_auto_device_map, model, budgets, **options)
        ours.check_device_map(model, actual[0])
        try:
            expected = outcome(theirs.infer_auto_device_map, model, budgets, **options)
        except (IndexError, AttributeError):  # accelerate fails on some ties.
            continue
        assert dict(actual[0]) == dict(expected[0]), seed
        # accelerate leaves the buffers of a tied partner out of its warning.
        assert actual[1] == expected[1] or ours.find_tied_parameters(model), seed
        compared += 1
    assert compared > 0.9 * count


def test_a_split_module_keeps_its_buffers_and_similar_names_are_not_confused():
    model = nn.Sequential(nn.Sequential(*(nn.Linear(4, 4) for _ in range(11))), nn.Linear(4, 4))
    model[0].register_buffer("table", torch.zeros(2))
    model[1].weight = model[0][1].weight
    device_map = ours.infer_auto_device_map(model, {0: 400, "cpu": 10_000})
    assert device_map["0.table"] == "cpu"
    assert device_map["0.1"] == device_map["1"] == 0


def test_an_empty_device_is_explained(caplog):
    with caplog.at_level(logging.INFO):
        assert ours.infer_auto_device_map(nn.Sequential(nn.Linear(4, 4)), {0: 10}) == {"0": "disk"}
    assert "insufficient memory" in caplog.text


@pytest.mark.parametrize("size", [7, "5GB", "1.5MiB", "100Mb", "2kib", "0.5KB", "1e3KB", "5", "1TB", "-1GB", -1, "GB"])
def test_file_sizes_read_as_in_accelerate(size):
    def read(library):
        try:
            return library.convert_file_size_to_int(size)
        except ValueError:
            return "refused"

    assert read(ours) == read(theirs)


def test_the_helpers_agree_with_accelerates():
    model = transformers_model("gpt2")[0]
    sizes, children = theirs.compute_module_sizes(model), list(model.named_children())
    calls = {
        "get_max_layer_size": (children, sizes, ["GPT2Block"]),
        "get_module_size_with_ties": (["lm_head.weight"], 5, sizes, children),
        "compute_module_total_buffer_size": (transformers_model("resnet")[0], "float16"),
        "get_non_persistent_buffers": (transformers_model("bert")[0], True, True),
        "get_max_memory": ({"cpu": "1GiB", 1: 5, 0: "2MB"},),
    }
    for name, arguments in calls.items():
        assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments), name
    with pytest.warns(UserWarning, match=r"do not match any submodules.*nothing"):
        ours.check_device_map(model, {"": 0, "nothing": 1})


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_plan_foretells_what_a_pass_reads(kind, tmp_path):
    transformers_model(kind, 12)[0].save_pretrained(tmp_path)
    traffic = []
    for budget in ("10%", "50%", "90%", "200%"):
        plan = json.loads(run_program("plan", tmp_path, "--budget", budget, "--json", check=True).stdout)
        assert plan["resident_bytes"] + plan["staging_bytes"] + plan["scratch_bytes"] <= plan["budget_bytes"]
        model = headrace.load(tmp_path, budget=budget, io="cached")
        before = headrace.stats(model)
        model(tokens(1, 1))
        assert before.budget_bytes == plan["budget_bytes"]
        assert headrace.stats(model).bytes_read - before.bytes_read == pytest.approx(
            plan["bytes_read_per_pass"], rel=0.02
        )
        traffic.append(plan["bytes_read_per_pass"])
    assert traffic == sorted(set(traffic), reverse=True)


def test_plan_explains_itself_and_refuses_an_impossible_budget(tmp_path):
    transformers_model("vit")[0].save_pretrained(tmp_path)
    text = run_program("plan", tmp_path, "--budget", "200KB", check=True).stdout
    assert all(
        word in text for word in ("█", "░", "resident", "staging", "Headroom", "Read each pass", "Smallest budget")
    )
    smallest = json.loads(run_program("plan", tmp_path, "--json").stdout)["smallest_budget_bytes"]
    refused = run_program("plan", tmp_path, "--budget", smallest - 1)
    assert refused.returncode == 1
    assert f"({smallest} bytes)" in refused.stderr
    assert headrace.stats(headrace.load(tmp_path, budget=smallest)).budget_bytes == smallest
