"""Models that share a budget."""

import copy
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import headrace

MIB = 1 << 20
X = torch.linspace(-1, 1, 512)[None]


def stack(seed):
    """6 MiB."""
    torch.manual_seed(seed)
    return nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(6)]).requires_grad_(False)


def streamed(folder, seed, budget):
    headrace.save(stack(seed), folder / str(seed))
    return headrace.stream(stack(99), folder / str(seed), budget=budget, io="direct")


def bytes_read_by_a_pass(model, seed):
    before = headrace.stats(model).bytes_read
    torch.testing.assert_close(model(X), stack(seed)(X))
    return headrace.stats(model).bytes_read - before


def test_memory_moves_to_the_model_in_use_and_is_freed_when_a_model_goes(tmp_path):
    shared = headrace.Budget("8MiB")
    models = [streamed(tmp_path, seed, shared) for seed in range(3)]
    for seed in (0, 1, 2, 0):
        assert [bytes_read_by_a_pass(models[seed], seed) for _ in range(5)][-1] == 0
    figures = headrace.stats(shared)
    assert figures.budget_bytes == shared.bytes == 8 * MIB
    assert 6 * MIB <= figures.held_bytes <= figures.peak_bytes <= 8 * MIB
    assert figures.bytes_read == sum(headrace.stats(model).bytes_read for model in models)
    assert headrace.stats(nn.ModuleList(models)) == figures
    models.clear()
    gc.collect()
    assert (headrace.stats(shared).held_bytes, headrace.stats(shared).bytes_read) == (0, figures.bytes_read)


def test_a_model_with_no_file_is_spilled_for_another_and_comes_back():
    shared = headrace.Budget("8MiB")
    models = [headrace.stream(stack(seed), budget=shared) for seed in range(2)]
    for seed in (0, 0, 0, 0, 1, 1, 1, 1, 0):
        bytes_read_by_a_pass(models[seed], seed)
    assert 0 < headrace.stats(shared).bytes_written <= 12 * MIB


def test_a_new_model_with_no_file_displaces_an_idle_one_and_is_not_spilled(tmp_path):
    shared = headrace.Budget("8MiB")
    idle = streamed(tmp_path, 0, shared)
    model = headrace.stream(stack(1), budget=shared)
    assert bytes_read_by_a_pass(model, 1) == headrace.stats(shared).bytes_written == 0
    bytes_read_by_a_pass(idle, 0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_that_comes_back_reads_its_weights_about_once(tmp_path, family):
    sizes = {"num_hidden_layers": 6, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.AutoConfig.for_model(family, intermediate_size=1024, max_position_embeddings=8, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    shared = headrace.Budget(size * 3 // 2)
    models = [headrace.load(tmp_path, budget=shared, io="direct") for _ in range(2)]
    before = headrace.stats(shared).bytes_read
    models[0](torch.tensor([[1]]))
    # Up to half of the budget has been read ahead for the next pass.
    assert size / 2 < headrace.stats(shared).bytes_read - before < size + shared.bytes / 2


def test_threads_that_each_need_two_models_weights_whole_take_turns():
    shared = headrace.Budget("3MB")
    plain = [layer.weight for layer in stack(0)[:4]]
    weights = [headrace.stream(layer, budget=shared).weight for layer in stack(0)[:4]]

    def correlate(tensors, first):
        return torch.conv2d(tensors[first][None, None], tensors[first + 1][None, None])

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(correlate, [weights] * 40, [0, 2] * 20))
    torch.testing.assert_close(results, [correlate(plain, 0), correlate(plain, 2)] * 20)


def test_models_with_no_budget_share_the_default_one(tmp_path):
    models = nn.ModuleList(streamed(tmp_path, seed, None) for seed in range(3))
    assert headrace.stats(models).budget_bytes == headrace.stats(models[0]).budget_bytes
    assert headrace.stats(models).held_bytes == 3 * headrace.stats(models[0]).held_bytes


@pytest.mark.parametrize("inherits", [False, True])
def test_training_takes_its_buffers_from_a_shared_budget(tmp_path, inherits):
    shared = headrace.Budget("4MiB")
    teacher, reference = streamed(tmp_path, 0, shared), stack(1).requires_grad_()
    adamw = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0}}
    config = {"optimizer": adamw, "train_batch_size": 1, "gradient_clipping": 0}
    if inherits:
        on_disk = {"device": "nvme", "nvme_path": str(tmp_path)}
        config["zero_optimization"] = {"stage": 3, "offload_param": on_disk, "offload_optimizer": on_disk}
        student = streamed(tmp_path, 1, shared).requires_grad_()
        engine = headrace.initialize(model=student, config=config)[0]
    else:
        engine = headrace.initialize(model=copy.deepcopy(reference), config=config, budget=shared)[0]
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0, eps=1e-8)
    for _ in range(2):
        target = teacher(X)
        loss, expected = ((model(X) - target).square().sum() for model in (engine, reference))
        torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
        engine.backward(loss)
        engine.step()
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
    figures = headrace.stats(shared)
    assert figures.held_bytes > headrace.stats(teacher).held_bytes + MIB // 2
    assert figures.peak_bytes <= headrace.stats(engine).budget_bytes == 4 * MIB


def report_budget(models, shared, results):
    output = models[1](X).tolist()
    results.put((headrace.stats(models).budget_bytes, headrace.stats(shared).held_bytes, output))


def test_a_spawned_process_gets_one_budget_for_the_models_that_share_it(tmp_path):
    shared = headrace.Budget("2MiB")
    models = nn.ModuleList(streamed(tmp_path, seed, shared) for seed in range(2))
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    (child := context.Process(target=report_budget, args=(models, copy.copy(shared), results))).start()
    budget_bytes, held_bytes, output = results.get(timeout=300)
    child.join()
    assert 0 < held_bytes <= budget_bytes == 2 * MIB
    torch.testing.assert_close(torch.tensor(output), stack(1)(X))


@pytest.mark.parametrize(
    ("size", "words"), [("50%", "share of one model"), ("lots", "'lots'"), (1000, "smallest budget"), (None, "None")]
)
def test_a_size_that_cannot_be_shared_is_refused(size, words):
    with pytest.raises(headrace.HeadraceError, match=words):
        headrace.Budget(size)


def test_a_model_that_cannot_work_in_the_budget_is_refused_by_name():
    with pytest.raises(headrace.BudgetError, match="'weight'"):
        headrace.stream(nn.LayerNorm(500_000), budget=headrace.Budget("1MB"))
