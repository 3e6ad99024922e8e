"""A few behaviours depend on who calls. Each test fails if a release of PyTorch, peft or Python moves that call, or
puts another frame in between."""

import re
import signal
import sys
from pathlib import Path

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import headrace
from headrace.training import signals
from support.models import transformers_model


@pytest.fixture
def layer():
    return headrace.stream(nn.Linear(8, 8), budget="1MB")


def test_module_to_sees_no_wrapper_subclass_and_all_others_do(layer):
    identity, layer.weight.label = layer.weight._cdata, "kept"
    layer.to(torch.bfloat16)
    assert (layer.weight._cdata, vars(layer.weight).get("label")) == (identity, "kept"), "Module._apply swapped it"
    assert is_traceable_wrapper_subclass(layer.weight)


def test_only_what_a_state_dict_detaches_has_an_address(layer):
    assert type(layer.state_dict()["weight"]).__name__ == "StateEntry", "Module._save_to_state_dict has changed"
    with pytest.raises(headrace.HeadraceError, match="has no address"):
        layer.weight.detach().data_ptr()


def test_only_load_state_dict_assigns_into_the_budget(layer):
    weight, own = layer.weight, nn.Parameter(torch.ones(8))
    layer.load_state_dict({"weight": torch.eye(8), "bias": torch.zeros(8)}, assign=True)
    assert layer.weight is weight, "Module._load_from_state_dict has changed"
    assert torch.equal(weight.clone(), torch.eye(8))
    layer.bias = own
    assert layer.bias is own


def test_only_lowering_an_exported_program_is_refused_the_id(layer):
    program = torch.export.export(layer, (torch.ones(2, 8),))
    with pytest.raises(headrace.HeadraceError, match="decomposed program cannot hold"):
        program.run_decompositions()
    assert layer.weight.__tensor_flatten__()[0] == ["_id"]


@pytest.mark.filterwarnings("ignore:.*(no longer tied|tie_word_embeddings).*")
@pytest.mark.parametrize("stays_tied", [True, False])
def test_only_peft_compares_addresses(stays_tied, tmp_path):
    transformers_model("gpt2")[0].save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="1MB")
    if not stays_tied:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    assert peft.get_peft_model(model, config).merge_and_unload().config.tie_word_embeddings is stays_tied
    with pytest.raises(headrace.HeadraceError, match="has no address"):
        model.get_input_embeddings().weight.data_ptr()


@pytest.mark.parametrize(
    "widen", [nn.Module.float, lambda x: x.to("cpu", torch.float32), peft.prepare_model_for_kbit_training]
)
def test_only_a_cast_of_the_whole_model_leaves_a_quantized_weight_packed(widen):
    layer = headrace.stream(nn.Linear(256, 64), budget="1MB", storage_dtype="int8")
    exact = layer.weight.detach().clone()
    layer.bfloat16()
    assert torch.equal(layer.weight.float().clone(), exact.bfloat16().float())
    widen(layer)
    assert layer.weight._cell.layout.format.is_blocks
    assert torch.equal(layer.weight.clone(), exact)


def test_a_signals_handler_is_known_even_after_it_has_removed_itself():
    seen = []

    class Handler:
        def __call__(self, number, frame):
            signal.signal(number, before)
            seen.append(signals.is_interruption())

    before = signal.signal(signal.SIGUSR1, Handler())
    signal.raise_signal(signal.SIGUSR1)
    assert (seen, signals.is_interruption()) == ([True], False), f"Python {sys.version} calls handlers differently"


def test_only_a_recurrent_layer_is_told_that_its_weights_are_not_on_cuda(monkeypatch):
    model = headrace.stream(nn.GRU(4, 4), budget="1MB")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.backends.cudnn.m, "is_acceptable", lambda _: pytest.fail("flatten_parameters went on"))
    model.flatten_parameters()
    assert model.weight_hh_l0.is_cuda


def test_only_an_optimizer_that_asks_whether_a_weight_is_a_leaf_takes_it(layer):
    assert layer.weight.is_leaf
    assert not layer.weight._post_accumulate_grad_hooks
    torch.optim.SGD(layer.parameters())
    assert layer.weight._post_accumulate_grad_hooks, "Optimizer.add_param_group has changed"


def test_only_accelerates_offloading_is_kept_from_making_a_weight_meta(layer):
    assert layer.weight.to("meta").is_meta
    accelerate.utils.set_module_tensor_to_device(layer, "weight", "meta")
    assert not layer.weight.is_meta, "set_module_tensor_to_device has changed"


def test_only_safetensors_gets_a_copy_for_an_address():
    layer = headrace.stream(nn.Linear(512, 512), budget="500KB")
    tensors = {"whole": layer.weight, "data": layer.bias.data, "row": layer.weight[5:6].detach().cpu()}
    for name, values in safetensors.torch.load(safetensors.torch.save(tensors)).items():
        assert torch.equal(values, tensors[name].clone())
    with pytest.raises(headrace.HeadraceError, match="has no storage"):
        layer.weight.untyped_storage().data_ptr()


def test_nothing_else_looks_at_the_stack():
    package = Path(headrace.__file__).parent
    looks = re.compile(r"\b(called_from|calling_\w+|_getframe|currentframe|inspect\.stack|extract_stack)\(")
    found = {str(path.relative_to(package)): len(looks.findall(path.read_text())) for path in package.rglob("*.py")}
    assert {name: count for name, count in found.items() if count} == {
        "streaming/assignment.py": 1,
        "streaming/callers.py": 7,
        "streaming/derived.py": 1,  # With resized heads in test_load_options.py, and fused layers in test_pipelines.py.
        "streaming/dispatch.py": 1,
        "streaming/handle.py": 10,  # Offloading is in test_pipelines.py, and the savers in test_own_optimizers.py.
        "streaming/moves.py": 1,  # With the moves in on_device_programs.py.
        "streaming/shortcuts.py": 2,  # One test needs a device, and is with the experts' in on_device_operations.py.
        "streaming/storages.py": 1,
        "streaming/views.py": 1,
        "training/own_optimizers.py": 1,  # With the subclasses in test_own_optimizers.py.
        "training/signals.py": 2,
    }, "Each new use needs a test."
