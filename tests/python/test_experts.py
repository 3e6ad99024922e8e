"""Mixtures of experts read only those that are routed to, and keep the popular ones."""

import json
import time

import pytest
import torch
from torch import nn

import headrace
from support.models import assert_agrees, streamed_twin, tokens, transformers_model

WIDTH = 256
EXPERT_BYTES = 4 * WIDTH * WIDTH


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))

    def forward(self, x, routes):
        return torch.stack([self.experts[route](row) for row, route in zip(x, routes, strict=True)])


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ParameterDict({"up": torch.randn(8, WIDTH, WIDTH)})

    def forward(self, x, routes):
        return torch.stack([row @ self.experts["up"][route] for row, route in zip(x, routes, strict=True)])


class Gathered(Stacked):
    def forward(self, x, routes):
        return torch.bmm(x[:, None], self.experts["up"][torch.tensor(routes)])[:, 0]


@pytest.mark.parametrize("layer", [Separate, Stacked, Gathered])
def test_only_routed_experts_are_read_and_those_in_use_come_to_stay(layer, tmp_path):
    x = torch.randn(2, WIDTH)

    def bytes_read_for(routes):
        before = headrace.stats(model).bytes_read
        assert_agrees(model(x, routes), plain(x, routes))
        return headrace.stats(model).bytes_read - before

    plain, model = streamed_twin(layer, tmp_path, budget="70KB", io="direct")
    for routes in ([1, 6], [2, 5]):
        assert 2 * EXPERT_BYTES - 70_000 <= bytes_read_for(routes) <= 2 * EXPERT_BYTES
    plain, model = streamed_twin(layer, tmp_path, budget=5 * EXPERT_BYTES, io="direct")
    for routes in ([1, 6], [2, 5]):
        costs = [bytes_read_for(routes) for _ in range(40)]
        assert costs[-5:] == [0] * 5 < costs[:5]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_next_layers_experts_are_read_before_its_router_runs_and_each_only_once(implementation, tmp_path):
    plain = transformers_model("mixtral", layers=4)[0]
    with torch.no_grad():  # As in a trained model, a layer changes its input little.
        for name, parameter in plain.named_parameters():
            parameter.mul_(0.02 if "down_proj" in name or "o_proj" in name else 1)
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="1MB", io="direct")
    model.set_experts_implementation(implementation)
    with torch.no_grad():
        for token in tokens(40, 1):
            assert_agrees(model(token[None]).logits, plain(token[None]).logits)
        # The readers get time to begin, however busy the machine is.
        model.model.layers[2].register_forward_pre_hook(lambda *_: time.sleep(0.2))
        with headrace.timeline(tmp_path / "trace.json"):
            model(tokens(1, 1))
        with headrace.timeline(tmp_path / "prompt.json"):
            model(tokens(4, 50))
    spans = [
        each for each in json.loads((tmp_path / "trace.json").read_text()) if ".2.mlp." in each["args"].get("of", "")
    ]
    router = max(each["ts"] for each in spans if each["name"] == "compute" and ".gate." in each["args"]["of"])
    assert any(each["name"] == "read" and "experts" in each["args"]["of"] and each["ts"] < router for each in spans)
    reads = [each["args"] for each in json.loads((tmp_path / "prompt.json").read_text()) if each["name"] == "read"]
    # The first layer's experts are guessed at again, for the next pass.
    for name, stack in plain.named_parameters():
        if "experts" in name and ".0." not in name:
            assert stack.nbytes / 2 < sum(each["bytes"] for each in reads if each["of"] == name) <= stack.nbytes


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("as_stacks", [False, True])
def test_two_experts_of_eight_cost_a_quarter_of_the_bytes(implementation, as_stacks, tmp_path):
    plain = transformers_model("mixtral")[0]
    plain.save_pretrained(tmp_path, save_original_format=not as_stacks)
    model = headrace.load(tmp_path, budget="70KB")
    model.set_experts_implementation(implementation)
    layer, x = model.model.layers[0].mlp, plain.model.embed_tokens(tokens(1, 1))
    before = headrace.stats(model).bytes_read
    assert_agrees(layer(x), plain.model.layers[0].mlp(x))
    quarter = sum(p.nbytes for p in layer.experts.parameters()) / 4
    assert headrace.stats(model).bytes_read - before == pytest.approx(quarter, abs=70_000)
