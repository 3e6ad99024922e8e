"""Each family's GGUF file against the plain transformers model that holds the same values."""

import copy
import functools

import gguf
import peft
import pytest
import torch

import headrace
from support.gguf_families import FAMILIES, MIXED, MIXTURES, inputs, make
from support.gguf_files import BLOCK_TYPES, PLAIN_TYPES
from support.models import assert_agrees, run_program

BUDGET = "600KB"
ENCODERS = ("t5encoder", "umt5encoder")
LARGE = ("gemma2-27b", "gemma3-27b")
USUAL_SIZE = tuple(family for family in FAMILIES if family not in LARGE)
GENERATORS = tuple(family for family in USUAL_SIZE if family not in ENCODERS)


def each(names, *by_default):
    return [pytest.param(name, marks=() if name in by_default else pytest.mark.exhaustive) for name in names]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def once(family, types, parts):
        return make(family, tmp_path_factory.mktemp(family), types, parts)

    def with_own_reference(family, types=MIXED, parts=1):
        path, reference = once(family, types, parts)
        return path, copy.deepcopy(reference).requires_grad_(False)

    return with_own_reference


def load(path, **options):
    return headrace.load(path, **{"budget": BUDGET, "exact": True, "dtype": torch.float32} | options)


@torch.no_grad()
def assert_same_outputs(model, reference):
    # Phi-3 has one set of RoPE factors for short texts and another for long ones.
    for arguments in (inputs(reference), inputs(reference, length=5, batch=1)):
        assert_agrees(model(**arguments)[0], reference(**arguments)[0])


@pytest.mark.parametrize("family", each(FAMILIES, *USUAL_SIZE))
def test_load_gives_the_library_class_and_its_logits(family, made):
    path, reference = made(family)
    model = load(path)
    assert type(model) is type(reference)
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    assert_same_outputs(model, reference)


@pytest.mark.parametrize("family", each(("llama-biases", "mixtral", "gpt-oss", "gpt2", "t5"), "llama-biases"))
@pytest.mark.parametrize("type", [*PLAIN_TYPES, *BLOCK_TYPES])
def test_every_type(type, family, tmp_path):
    path, reference = make(family, tmp_path, type)
    assert_same_outputs(load(path), reference)


@pytest.mark.parametrize("family", ["llama3", "mixtral-old"])
def test_a_split_file(family, made):
    path, reference = made(family, parts=3)
    assert_same_outputs(load(path), reference)


@pytest.mark.parametrize("family", each(GENERATORS, "llama3", "gemma2", "gpt-oss", "gpt2", "t5-gated"))
def test_greedy_generation(family, made):
    path, reference = made(family)
    prompt = inputs(reference, length=20, batch=1)["input_ids"]
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (model.generate(prompt, **options) for model in (load(path), reference))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_agrees(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", each(GENERATORS, "llama", "qwen3moe", "gpt-oss", "gpt2", "t5-gated"))
def test_rounded_activations_stay_close(family, mode, made):
    path, reference = made(family)
    model, arguments = load(path, exact=False), inputs(reference)
    with mode():
        actual, expected = (each(**arguments).logits.double().log_softmax(-1) for each in (model, reference))

    def divergence(other):
        # Rounding may change a router's choice for a few tokens, which would dominate a mean.
        return (expected.exp() * (expected - other)).sum(-1).median()

    assert 1e-10 < divergence(actual) < 0.005 * divergence(expected.flip(0))


@pytest.mark.parametrize("family", each(USUAL_SIZE, "llama3", "mixtral", "gemma3", "gpt2", "t5"))
def test_stream_fills_a_model_built_from_the_original_configuration(family, made):
    path, reference = made(family)
    with headrace.init_empty_weights():
        empty = type(reference)(reference.config)
    assert_same_outputs(headrace.stream(empty, path, budget=BUDGET, exact=True).eval(), reference)


def loss_of(output):
    return (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))).sum()


@pytest.mark.parametrize("family", each(USUAL_SIZE, "llama", "mixtral", "gpt-oss", "gpt2"))
def test_gradients_of_inputs_are_exact_without_being_asked(family, made):
    path, reference = made(family)
    arguments = inputs(reference, length=17)
    embedded = reference.get_input_embeddings()(arguments.pop("input_ids")).requires_grad_()
    actual, expected = (
        torch.autograd.grad(loss_of(model(inputs_embeds=embedded, **arguments)[0]), embedded)[0]
        for model in (load(path, exact=False), reference)
    )
    assert_agrees(actual, expected)


@pytest.mark.parametrize("family", each(USUAL_SIZE, "llama", "phi3", "gpt2", "t5-gated"))
def test_gradients_of_lora(family, made):
    path, reference = made(family)
    arguments, gradients = inputs(reference, length=17), []
    # peft would put adapters on stacked experts too, which makes dense copies of them.
    targets = r".*attn\.\w+_proj" if family.removesuffix("-old") in MIXTURES else "all-linear"
    for model in (load(path, exact=False), reference):
        torch.manual_seed(0)
        options = {"init_lora_weights": False, "fan_in_fan_out": family.startswith("gpt2")}
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options)).eval()
        loss_of(tuned(**arguments)[0]).backward()
        gradients.append({name: each.grad for name, each in tuned.named_parameters() if each.requires_grad})
    actual, expected = gradients
    assert actual.keys() == expected.keys() != set()
    for name in expected:
        assert_agrees(actual[name], expected[name], 2e-4)


@pytest.mark.parametrize("implementation", each(("eager", "grouped_mm", "batched_mm"), "eager", "grouped_mm"))
@pytest.mark.parametrize("family", MIXTURES)
def test_only_routed_experts_are_read(family, implementation, made):
    path, reference = made(family)
    budget, model = 100_000, load(path, budget=100_000, io="direct")
    model.set_experts_implementation(implementation)
    name = next(name for name, _ in reference.named_modules() if name.endswith(".experts"))
    experts, chosen = model.get_submodule(name), [1, 4]
    arguments = (torch.randn(1, 256), torch.tensor([chosen]), torch.tensor([[0.6, 0.4]]))
    before = headrace.stats(model).bytes_read
    with torch.no_grad():
        assert_agrees(experts(*arguments), reference.get_submodule(name)(*arguments))
    tensors = [each for each in gguf.GGUFReader(path).tensors if each.name.startswith("blk.0.")]
    stored = sum(each.n_bytes for each in tensors if "_exps" in each.name or each.name.count(".") == 4)
    routed = stored * len(chosen) / experts.num_experts
    assert headrace.stats(model).bytes_read - before == pytest.approx(routed, abs=budget)


@pytest.mark.parametrize("family", each(USUAL_SIZE, "llama3", "mixtral", "gemma3", "gpt-oss", "gpt2", "t5-gated"))
def test_convert_gives_a_folder_that_transformers_loads(family, made, tmp_path):
    path, reference = made(family)
    done = run_program("convert", path, tmp_path / "converted")
    assert done.returncode == 0, done.stderr
    model, report = type(reference).from_pretrained(
        tmp_path / "converted", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_same_outputs(model, reference)
