"""Regional compilation."""

import copy
import importlib
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import OptimizedModule

import headrace
from headrace.compat import accelerate
from headrace.compat.accelerate import hooks, utils
from headrace.compat.accelerate.big_modeling import attach_layerwise_casting_hooks
from support.denoiser import Block, Denoiser
from support.models import assert_agrees, own_functions_called, run_python, tokens, transformers_model

X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


class Counting:
    """A backend that goes as far as the graphs of operators, keeps those, and counts their runs."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        partition = torch._functorch.partitioners.min_cut_rematerialization_partition
        return aot_autograd(fw_compiler=self.keep, partition_fn=partition)(graph, inputs)

    def keep(self, graph, inputs):
        def run(arguments):
            self.runs += 1
            return graph(*arguments)

        self.graphs.append(graph)
        run._boxed_call = True
        return run

    def operators(self):
        return {str(node.target) for graph in self.graphs for node in graph.graph.nodes if node.op == "call_function"}


class Stack(nn.Module):
    def __init__(self, block=lambda: Block(128), depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def summary(model):
    return {each.name: (each.graphs, each.breaks, each.fallback) for each in headrace.compile_report(model)}


SET_UPS = {
    "stream": lambda model, folder: headrace.stream(model, budget="128KB"),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder),
    "cpu": lambda model, folder: accelerate.cpu_offload(model),
    "casting": lambda model, folder: attach_layerwise_casting_hooks(model, torch.half, torch.float),
}


@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_eight_offloaded_blocks_are_one_fused_graph(set_up, compile_first, tmp_path):
    plain, model, backend = Stack().half().float(), Stack().half().float(), Counting()
    for step in ("compile", "set up") if compile_first else ("set up", "compile"):
        if step == "compile":
            model = headrace.compile_regions(model, backend=backend, fullgraph=True)
        else:
            SET_UPS[set_up](model, tmp_path)
    with torch.no_grad():
        for _ in range(3):
            assert_agrees(model(X), plain(X))
    assert (len(backend.graphs), backend.runs, summary(model)) == (1, 24, {"Block": (1, [], None)})
    assert "headrace.multiply.default" in backend.operators()
    stats = headrace.stats(model)
    assert set_up != "stream" or stats.prefetch_hits > 10 * stats.prefetch_misses


@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_whole_model_compiles_too(set_up, tmp_path):
    model, backend = Stack(depth=2).half().float(), Counting()
    SET_UPS[set_up](model, tmp_path)
    with torch.no_grad():
        for _ in range(2):
            assert_agrees(torch.compile(model, backend=backend)(X), Stack(depth=2).half().float()(X))
    assert "headrace.multiply.default" in backend.operators()


def work(model, kind, inputs):
    with torch.no_grad():
        logits = model(**inputs).logits
    new_tokens = model.generate(tokens(), attention_mask=torch.ones_like(tokens()), max_new_tokens=5)
    model(**inputs, use_cache=False).logits.square().mean().backward()
    return logits, new_tokens


@pytest.mark.parametrize(
    ("kind", "deep"),
    [
        ("llama", 11),
        pytest.param("t5", 5, marks=exhaustive),
        *(pytest.param(kind, 22, marks=exhaustive) for kind in ("gpt2", "llama", "t5", "mixtral")),
    ],
)
def test_graphs_do_not_grow_with_depth_in_forward_generation_and_training(kind, deep, tmp_path):
    summaries = []
    for layers in (4, deep):
        torch._dynamo.reset()
        plain, inputs = transformers_model(kind, layers)
        plain.save_pretrained(tmp_path)
        model = headrace.compile_regions(headrace.load(tmp_path, budget="200KB"), backend="aot_eager")
        (logits, new_tokens), expected = work(model, kind, inputs), work(plain, kind, inputs)
        assert_agrees(logits, expected[0])
        assert torch.equal(new_tokens, expected[1])
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_agrees(ours.grad, theirs.grad, 1e-3)
        summaries.append(summary(model))
    assert summaries[0] == summaries[1]
    assert all(graphs > 0 and (breaks, fallback) == ([], None) for graphs, breaks, fallback in summaries[0].values())


class WithExperts(Block):
    def __init__(self):
        super().__init__(128)
        self.experts = nn.Parameter(torch.randn(2, 128, 128) / 11)

    def forward(self, x):
        routed = torch.ops.transformers.grouped_mm_fallback(x, self.experts.mT, torch.tensor([1, 3]).int())
        return routed + x[:, ::2] @ self.linear.weight[:, ::2].T


def test_stacked_experts_and_strided_views_compile():
    importlib.import_module("transformers.integrations.moe")
    plain = Stack(WithExperts, 2)
    model = headrace.compile_regions(headrace.stream(copy.deepcopy(plain), budget="70KB"), backend="aot_eager")
    with torch.no_grad():
        assert_agrees(model(X), plain(X))


def test_an_encoder_decoder_generates_with_fewer_graphs_than_layers():
    plain = transformers_model("t5", 12)[0]
    model = headrace.compile_regions(headrace.stream(copy.deepcopy(plain), budget="200KB"), backend="eager")
    assert torch.equal(*(each.generate(tokens(), max_new_tokens=5) for each in (model, plain)))
    graphs, breaks, fallback = summary(model)["T5Block"]
    assert (0 < graphs < 12, breaks, fallback) == (True, [], None)


class ReadsAnEarlierLayer(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x, cache):
        own = cache.update(x + 1, x, self.layer_idx)[0]
        return own.sum(2, keepdim=True) * cache.layers[max(self.layer_idx - 2, 0)].keys.mean()


def test_a_block_that_reads_another_layers_cache_gets_that_layers():
    import transformers

    def run(blocks):
        x, cache = torch.full((1, 1, 1, 2), 0.1), transformers.DynamicCache()
        for block in [*blocks, *blocks]:
            x = block(x, cache).tanh() - 0.7
        return torch.cat([layer.keys for layer in cache.layers])

    blocks = nn.ModuleList(map(ReadsAnEarlierLayer, range(5)))
    assert_agrees(run(headrace.compile_regions(blocks, backend="eager")), run(blocks))


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.offset = nn.Conv1d(128, 128, 5, padding=2), nn.Parameter(torch.randn(128, 3))

    def forward(self, x):
        return (self.conv(x) + self.offset).tanh() + self.offset


def test_training_keeps_no_fetched_weight_for_the_backward_pass():
    model = headrace.compile_regions(headrace.stream(Stack(Convolving, 4), budget="500KB"), backend=Counting())
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        model(X.T.clone().requires_grad_())
    assert 0 < max(sizes) < 128 * 128


def test_inductor_gives_the_same_values_and_leaves_the_weights_alone():
    plain = Stack(Convolving, 3)
    model = headrace.compile_regions(headrace.stream(copy.deepcopy(plain), budget="2MB"))
    for _ in range(3):
        for each in (model, plain):
            each(X.T.clone().requires_grad_()).sum().backward()
        assert_agrees(model(X.T.clone().requires_grad_()), plain(X.T))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.clone(), theirs)
        assert_agrees(ours.grad, theirs.grad)
    model.double()
    assert_agrees(model._orig_mod(X.T.double()), plain.double()(X.T.double()))


@pytest.mark.parametrize(
    "kind", ["llama", pytest.param("gpt2", marks=exhaustive), pytest.param("t5", marks=exhaustive)]
)
def test_load_compiles_a_narrow_model_under_inductor(kind, tmp_path):
    transformers_model(kind, 3)[0].save_pretrained(tmp_path)
    eager, model = (headrace.load(tmp_path, budget="100KB", storage_dtype="fp8", compile=c) for c in (False, True))
    assert torch.equal(*(each.generate(tokens(), max_new_tokens=6) for each in (model, eager)))
    assert all(graphs > 0 and (breaks, fallback) == ([], None) for graphs, breaks, fallback in summary(model).values())
    torch.testing.assert_close(
        *({k: v.clone() for k, v in each.state_dict().items()} for each in (model, eager)), rtol=0, atol=0
    )


def test_inductors_code_enters_no_python_for_products_and_vectors():
    plain, model = Stack(depth=3), headrace.compile_regions(headrace.stream(Stack(depth=3), budget="128KB"))
    with torch.no_grad():
        model(X)
        with torch.profiler.profile() as profile:
            output, entered = own_functions_called(lambda: model(X))
        assert_agrees(output, plain(X))
    assert entered.count("run") == 3
    assert not {"_multiply", "_fetch", "multiply", "read", "__torch_dispatch__"} & set(entered)
    assert not [event.name for event in profile.events() if event.name.startswith("headrace::")]


@torch.no_grad()
@pytest.mark.parametrize("has_breaks", [False, True])
def test_dynamos_settings_change_only_while_it_compiles(has_breaks):
    compiling, running = [], []

    def backend(graph, inputs):
        compiling.append(torch._dynamo.config.recompile_limit)
        return lambda *arguments: running.append(torch._dynamo.config.recompile_limit) or graph(*arguments)

    plain = Stack(lambda: Interrupted(128), 2) if has_breaks else Stack(depth=2)
    model = headrace.compile_regions(plain, backend=backend, dynamic=False)
    for rows in (3, 3, 2, 3):
        assert_agrees(model(X[:rows]), plain(X[:rows]))
    assert bool(headrace.compile_report(model)[0].breaks) == has_breaks
    assert (set(compiling), set(running), len(running)) == ({32}, {8}, 4 * len(compiling))
    with torch.compiler.set_stance("force_eager"):
        assert_agrees(model(X), plain(X))
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="Detected recompile"):
        model(X[:1])
    assert len(running) == 4 * len(compiling)
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: backend(graph, inputs)):
        assert_agrees(model(X[:1]), plain(X[:1]))
    assert set(compiling) == {32}


def test_the_option_that_disables_compiling_runs_eagerly():
    model = headrace.compile_regions(Stack(), disable=True)
    assert_agrees(model(X), Stack()(X))
    assert headrace.compile_report(model)[0].graphs == 0


def test_hidden_states_are_still_collected():
    plain, inputs = transformers_model("llama", 3)
    model = headrace.compile_regions(copy.deepcopy(plain), backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(
            *(each(**inputs, output_hidden_states=True).hidden_states for each in (model, plain))
        )


def test_the_structure_that_accelerate_gives():
    model, inputs = transformers_model("gpt2")
    compiled = utils.compile_regions(model, mode="reduce-overhead")
    assert compiled._orig_mod is model
    for twin, own in ((compiled.transformer.h[0], model.transformer.h[0]), (compiled.lm_head, model.lm_head)):
        assert isinstance(twin, OptimizedModule)
        assert twin._orig_mod is own
    assert (utils.has_compiled_regions(compiled), utils.has_compiled_regions(model)) == (True, False)
    assert list(compiled.state_dict()) == list(model.state_dict())

    wrapped = utils.compile_regions(nn.DataParallel(model), backend="eager")
    assert utils.extract_model_from_parallel(wrapped, keep_torch_compile=False) is model
    kept = utils.extract_model_from_parallel(wrapped)
    assert (kept is wrapped, kept._orig_mod is model) == (True, True)
    assert_agrees(kept(**inputs).logits, model(**inputs).logits)


class WithHeads(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.heads = nn.ModuleDict({"a": nn.Linear(128, 2), "b": nn.Sequential(nn.Tanh(), nn.Linear(128, 3))})

    def forward(self, x):
        x = super().forward(x)
        return self.heads["b"](x) + self.heads["a"](x).sum() + self.heads["b"][1].bias


def test_a_hooked_root_its_containers_and_its_copies_run_compiled_code():
    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    backend = Counting()
    model = headrace.compile_regions(hooks.add_hook_to_module(WithHeads(), Doubling()), backend=backend)
    twin = copy.deepcopy(model)
    model.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in WithHeads().state_dict().items()})
    assert_agrees(twin(X), 2 * WithHeads()(X))
    assert not model(X).any()
    assert (backend.runs, set(summary(model))) == (8, {"Block", "Linear", "Sequential"})
    assert_agrees(pickle.loads(pickle.dumps(headrace.compile_regions(WithHeads(), backend="eager")))(X), WithHeads()(X))


def test_compiling_in_place():
    backend, model = Counting(), Denoiser(128)
    expected = model(X).sample
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    assert_agrees(model(X).sample, expected)
    assert (backend.runs, summary(model)) == (4, {"Block": (1, [], None)})
    model._repeated_blocks = ["Other"]
    with pytest.raises(ValueError, match="_repeated_blocks"):
        model.compile_repeated_blocks()


class Interrupted(Block):
    def forward(self, x):
        x = self.linear(x)
        torch._dynamo.graph_break()
        return self.norm(x) @ self.linear.weight.tanh()


def test_breaks_and_the_limit_on_graphs_are_reported():
    plain = Stack(lambda: Interrupted(128), 3)
    model = headrace.compile_regions(headrace.stream(copy.deepcopy(plain), budget="128KB"), backend="aot_eager")
    assert_agrees(model(X), plain(X))
    assert "graph_break" in headrace.compile_report(model)[0].breaks[0]

    model = headrace.compile_regions(Stack(), backend="eager", dynamic=False)
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(UserWarning, match="Block run without compilation"),
    ):
        outputs = [model(X[:rows]) for rows in (3, 2)]
    assert_agrees(outputs[1], Stack()(X[:2]))
    assert "limit" in headrace.compile_report(model)[0].fallback


PROGRAM = """
import warnings, torch, headrace
plain = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
expected = plain(torch.ones(2, 8))
with warnings.catch_warnings(record=True) as caught, torch.no_grad():
    model = headrace.compile_regions(headrace.stream(plain))
    torch.testing.assert_close(model(torch.ones(2, 8)), expected)
report, = headrace.compile_report(model)
counters = torch._dynamo.utils.counters
hits = counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]
print(report.graphs, hits > 0, [str(each.message) for each in caught if "compil" in str(each.message)])
"""


def test_without_a_compiler_there_is_one_warning():
    output = run_python(PROGRAM, env=os.environ | {"CXX": "/nowhere/c++"})
    assert output.startswith("0 False")
    assert output.count("there is no C++ compiler") == 1


def test_compiled_code_is_reused_only_by_the_same_source(tmp_path):
    package = shutil.copytree(Path(headrace.__file__).parent, tmp_path / "headrace")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    outputs = [run_python(PROGRAM, env=environment) for _ in range(2)]
    with (package / "streaming" / "traced.py").open("a") as source:
        source.write("# A later commit of the same version.\n")
    outputs.append(run_python(PROGRAM, env=environment))
    assert outputs == ["1 False []\n", "1 True []\n", "1 False []\n"]


@pytest.mark.parametrize("compile_first", [False, True])
def test_a_hook_inside_one_block_runs_for_that_block_alone(compile_first):
    plain, model = (Stack(lambda: nn.Sequential(nn.Linear(128, 128), nn.Tanh()), 3) for _ in range(2))
    twin = headrace.compile_regions(headrace.stream(model, budget="1MB"), backend="aot_eager")
    with torch.no_grad():
        if compile_first:
            twin(X)
        for each in (plain, model):
            each.blocks[1][0].register_forward_hook(lambda module, inputs, output: -output)
        assert_agrees(twin(X), plain(X))
