"""`Trainer(deepspeed=…)` and accelerate's plugin under `headrace exec`, against one plain process with no DeepSpeed."""

import os
import sys

import pytest
import torch

from headrace.compat.deepspeed.utils import zero_to_fp32
from support import programs
from support.models import PROGRAM, assert_agrees, transformers_model

SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
ADAMW = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}}
ON_DISK = {"offload_param": {"device": "nvme"}, "offload_optimizer": {"device": "nvme"}}


def config(stage, more=None, **zero):
    automatic = dict.fromkeys(("reduce_bucket_size", "stage3_param_persistence_threshold"), "auto")
    sharding = {"stage": stage} | (automatic if stage == 3 else {}) | zero
    sections = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": sharding}
    return dict.fromkeys(SIZES, "auto") | sections | (more or {})


# Each has the kind of run, the options that the plain run has too, and those that it lacks.
SAMPLED = {
    "stage 3": ("trainer", {"evaluates_first": True}, {"deepspeed": config(3)}),
    "stage 3 with peft": ("trainer", {"adapts": True}, {"deepspeed": config(3), "use_cpu": True}),
    "plugin": ("accelerator", {}, {"zero_stage": 3, "gradient_clipping": 0.5}),
}
OTHERS = {
    "stage 3 on a disk": ("trainer", {"weight_decay": 0}, {"deepspeed": config(3, ADAMW, **ON_DISK)}),
    "stage 2 offloaded": ("trainer", {}, {"deepspeed": config(2, offload_optimizer={"device": "cpu"})}),
    "stage 1": ("trainer", {"load_best_model_at_end": True}, {"deepspeed": config(1)}),
    "stage 2 with peft": ("trainer", {"adapts": True, "gradient_checkpointing": True}, {"deepspeed": config(2)}),
    "stage 3 resized": ("trainer", {"tokens": 310, "load_best_model_at_end": True}, {"deepspeed": config(3)}),
    "sft": ("sft", {}, {"deepspeed": config(3)}),
    "dpo": ("dpo", {}, {"deepspeed": config(3)}),
    "plugin at stage 2": ("accelerator", {}, {"zero_stage": 2, "gradient_clipping": 0.5}),
}
IS_EXHAUSTIVE = bool(os.environ.get("HEADRACE_EXHAUSTIVE"))
CASES = SAMPLED | (OTHERS if IS_EXHAUSTIVE else {})
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LAUNCHERS = {"torchrun, 2 ranks": [*TORCHRUN, "--nproc-per-node", "2"]}
if IS_EXHAUSTIVE:
    LAUNCHERS["no launcher"] = [sys.executable]
    LAUNCHERS |= {f"launch, {ranks} ranks": [PROGRAM, "launch", "--num-processes", str(ranks)] for ranks in (1, 2)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    source = programs.save_with_tokenizer("llama", folder / "model")
    cases = {name: (kind, options) for name, (kind, options, _) in CASES.items()}
    return source, folder / "run", programs.run("training.py", source, folder / "run", cases)


@pytest.fixture(scope="module", params=LAUNCHERS)
def ours(request, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours") / "run"
    cases = {name: (kind, options | more) for name, (kind, options, more) in CASES.items()}
    return folder, programs.run("training.py", plain[0], folder, cases, programs.STREAMED, LAUNCHERS[request.param])


@pytest.mark.parametrize("name", CASES)
def test_the_same_losses_and_weights(name, ours, plain):
    (our_folder, found), (_, plain_folder, expected) = ours, plain
    assert found[name]["wrapper"] == "headrace.training.trainer"
    assert (found[name]["moments"] == ["Handle"]) == ("disk" in name)
    programs.assert_trained_alike(found[name], our_folder / name, expected[name], plain_folder / name)


def test_a_checkpoint_gives_its_weights_to_any_process_and_leaves_out_frozen_ones(ours):
    folder, _ = ours
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(
        transformers_model("llama")[0], folder / "stage 3/checkpoint-5"
    )
    saved = type(model).from_pretrained(folder / "stage 3/unbroken")
    assert_agrees(*(torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, saved)), 0)
    adapter = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder / "stage 3 with peft/checkpoint-5")
    assert len(adapter) == 8
    assert all("lora_" in name for name in adapter)
