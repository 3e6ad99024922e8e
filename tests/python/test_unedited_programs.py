"""Programs that know nothing of headrace give the same under `headrace exec` as without it."""

import os

import pytest
import torch

from support import programs
from support.models import assert_agrees
from support.pipelines import stable_diffusion


def both_ways(script, source, out, cases, before=programs.STREAMED, **options):
    plain = programs.run(script, source, out / "plain", cases, **options)
    return programs.run(script, source, out / "ours", cases, before, **options), plain


def assert_inferred_alike(ours, plain):
    for name, expected in plain.items():
        assert (ours[name]["kinds"], expected["kinds"]) == (["Handle"], ["Parameter"])
        if torch.is_tensor(expected["value"]):
            assert_agrees(ours[name]["value"], expected["value"])
        else:
            assert ours[name]["value"] == expected["value"]


def test_transformers_sentence_transformers_and_diffusers(tmp_path):
    for kind in ("llama", "bert"):
        programs.save_with_tokenizer(kind, tmp_path / kind)
    stable_diffusion().save_pretrained(tmp_path / "diffusion")
    assert_inferred_alike(*both_ways("inference.py", tmp_path, tmp_path, ["text", "sentences", "image"]))


@pytest.mark.hub
@pytest.mark.exhaustive
def test_a_pipeline_by_a_hub_name_alone(tmp_path):
    streamed = [*programs.STREAMED[:-1], "32MB"]
    assert_inferred_alike(*both_ways("inference.py", tmp_path, tmp_path, ["by_name_alone"], streamed, online=True))


TRAININGS = {"trainer": ("trainer", {}), "sft": ("sft", {}), "accelerator": ("accelerator", {})}
if os.environ.get("HEADRACE_EXHAUSTIVE"):
    TRAININGS |= {
        "dpo": ("dpo", {}),
        "best and resized": ("trainer", {"load_best_model_at_end": True, "tokens": 310, "optim": "adamw_torch"}),
        "checkpointing": ("trainer", {"gradient_checkpointing": True, "dataloader_num_workers": 1}),
        "autocast": ("sft", {"bf16": True, "use_cpu": True}),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, *both_ways("training.py", programs.save_with_tokenizer("llama", folder / "model"), folder, TRAININGS)


@pytest.mark.parametrize("name", TRAININGS)
def test_every_weight_is_trained_from_the_disk(name, trained):
    folder, ours, plain = trained
    assert (ours[name]["moments"], plain[name]["moments"]) == (["Handle"], ["Tensor"])
    tolerance = 3e-3 if name == "autocast" else 1e-4
    programs.assert_trained_alike(ours[name], folder / "ours" / name, plain[name], folder / "plain" / name, tolerance)
