"""`headrace.enable` and `headrace exec`."""

import concurrent.futures
import importlib.metadata
import os
import signal
import subprocess
import sys
import warnings

import accelerate
import numpy
import peft
import pytest
import torch
import transformers as tf

import headrace
from headrace.streaming.handle import Handle
from support import gguf_families
from support.mock_hub import MockHub, files_of
from support.models import PROGRAM, assert_agrees, run_program, run_python, tokens, transformers_model
from support.pipelines import image_of, stable_diffusion


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    transformers_model("llama")[0].bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def load(name, **options):
    return tf.AutoModelForCausalLM.from_pretrained(name, **options)


def is_streamed(model):
    return isinstance(model.get_input_embeddings().weight, Handle)


def test_its_end_undoes_everything(llama):
    def state():
        method = vars(tf.PreTrainedModel)["from_pretrained"]
        return method, list(sys.meta_path), dict(os.environ), sys.modules.get("deepspeed")

    plain, before = load(llama), state()
    with headrace.enable("300KB"):
        import deepspeed.ops.adam

        assert deepspeed.ops.adam is headrace.compat.deepspeed.ops.adam
        assert importlib.metadata.version("deepspeed") == deepspeed.__version__
        with pytest.raises(ModuleNotFoundError, match=r"deepspeed\.pipe"):
            import deepspeed.pipe
        model = load(llama)
    assert (state(), is_streamed(load(llama))) == (before, False)
    assert (is_streamed(model), model.dtype, model.training) == (True, torch.bfloat16, False)
    assert_agrees(model(tokens()).logits, plain(tokens()).logits, 0.02)


def test_models_share_one_budget_in_every_thread_and_the_innermost_counts(llama):
    shared = headrace.Budget("300KB")
    with headrace.enable(shared, dtype="float32", io="direct"), concurrent.futures.ThreadPoolExecutor() as pool:
        models = [load(llama, max_memory={"cpu": "1GB"}), pool.submit(load, llama, dtype=torch.float16).result()]
        with headrace.enable("75%", storage_dtype="fp8"):
            inner = load(llama)
        models.append(load(llama, dtype="auto"))
    assert [each.dtype for each in (*models, inner)] == [torch.float32, torch.float16, torch.float32, torch.bfloat16]
    assert headrace.stats(torch.nn.ModuleList(models)).budget_bytes == 300_000
    assert headrace.stats(inner).budget_bytes < 100_000


def test_missing_tensors_are_initialised_as_from_pretrained_does(llama):
    def classifier():
        torch.manual_seed(0)
        return tf.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=3)

    with headrace.enable(), pytest.warns(UserWarning, match=r"lacks 'score\.weight'"):
        model = classifier()
    assert is_streamed(model)
    assert torch.equal(model.score.weight.clone(), classifier().score.weight)


@pytest.mark.parametrize("storage", [None, "int8"])
def test_save_pretrained_writes_the_dtype_that_the_library_would(storage, llama, tmp_path):
    with headrace.enable(storage_dtype=storage):
        unedited = load(llama, dtype=torch.float32)
    own = headrace.load(llama, storage_dtype=storage)
    for model, options in ((unedited, {}), (own, {"state_dict": own.state_dict()})):
        model.lm_head.weight.data.add_(1e-5)
        model.save_pretrained(tmp_path, **options)
        for name, values in load(tmp_path).state_dict().items():
            assert values.dtype == torch.float32
            assert torch.equal(values, model.state_dict()[name].clone()), name


def test_an_optimizers_file_with_other_objects_loads_as_the_program_says(llama, tmp_path):
    with headrace.enable("300KB"):
        accelerator, model = accelerate.Accelerator(), load(llama, dtype=torch.float32)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=numpy.float64(0.25)))
        accelerator.save_state(tmp_path)
        optimizer.param_groups[0]["lr"] = 0
        accelerator.load_state(tmp_path, load_kwargs={"weights_only": False})
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_inside_accelerates_init_empty_weights(llama):
    with accelerate.init_empty_weights():
        plain = load(llama, device_map="cpu")
        with headrace.enable():
            model = load(llama, device_map="cpu")
    assert [(x.shape, x.device) for x in model.parameters()] == [(x.shape, x.device) for x in plain.parameters()]


def test_a_patch_that_another_library_makes_meanwhile_stays():
    code = """
import headrace, accelerate
with headrace.enable():
    accelerate.Accelerator.load_state = print
print(accelerate.Accelerator.load_state is print)
"""
    assert run_python(code) == "True\n"


def test_adapters_and_gguf_files(llama, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(load(llama), config).save_pretrained(tmp_path / "adapter")
    path = gguf_families.make("llama", tmp_path)[0]
    cases = [(tmp_path / "adapter", {}), (path.parent, {"gguf_file": path.name})]
    for name, options in cases:
        plain = load(name, dtype=torch.float32, **options)
        with headrace.enable("1MB", exact=True):
            model = load(name, dtype=torch.float32, **options)
        assert is_streamed(model)
        assert_agrees(model(tokens() % 100).logits, plain(tokens() % 100).logits)
    with headrace.enable():
        assert is_streamed(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))


def test_a_class_with_its_own_from_pretrained_runs_it_once(llama):
    class Counting(tf.LlamaForCausalLM):
        calls = 0

        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            cls.calls += 1
            return super().from_pretrained(*args, **kwargs)

    with headrace.enable(), warnings.catch_warnings(action="error", category=UserWarning):
        model = Counting.from_pretrained(llama)
    assert (type(model), is_streamed(model), Counting.calls) == (Counting, True, 1)


def test_what_cannot_be_streamed_loads_plainly_with_one_warning(llama):
    plain = load(llama)
    with headrace.enable(), pytest.warns(UserWarning, match="cannot stream.*state_dict= cannot be") as caught:
        model = tf.LlamaForCausalLM.from_pretrained(None, config=plain.config, state_dict=plain.state_dict())
    assert (len(caught), is_streamed(model)) == (1, False)
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)


def test_errors_are_the_librarys_own_but_for_the_budgets(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    with warnings.catch_warnings(action="error", category=UserWarning):
        with headrace.enable(), pytest.raises(OSError, match="no file named") as caught:
            load(tmp_path)
        assert not isinstance(caught.value, headrace.HeadraceError)
        with headrace.enable("1%"), pytest.raises(headrace.BudgetError, match="smallest budget"):
            load(llama)


@pytest.mark.parametrize(
    ("options", "message"), [({"budget": "lots"}, "lots"), ({"io": "fast"}, "fast"), ({"variant": "fp16"}, "'variant'")]
)
def test_bad_options_are_refused_and_change_nothing(options, message, llama):
    with pytest.raises(ValueError, match=message):
        headrace.enable(**options)
    assert not is_streamed(load(llama))


def test_names_on_the_hub(llama, tmp_path, monkeypatch):
    hub, plain = MockHub(), stable_diffusion()
    plain.save_pretrained(tmp_path / "pipeline")
    hub.push("mill/wheel", files_of(llama))
    hub.push("mill/picture", files_of(tmp_path / "pipeline"))
    hub.replace_real_hub(monkeypatch, tmp_path / "cache")
    try:
        with headrace.enable():
            assert is_streamed(load("mill/wheel"))
        for options in ({}, {"local_files_only": True}):
            pipeline = headrace.load("mill/picture", budget="1MB", **options)
            assert_agrees(image_of(pipeline), image_of(plain))
            assert headrace.stats(pipeline).budget_bytes == 1_000_000
    finally:
        hub.close()


def test_importing_patches_nothing_and_enabling_imports_nothing():
    code = """
import sys, headrace
finders = list(sys.meta_path)
headrace.enable
assert sys.meta_path == finders
headrace.enable("1MB")
print([name for name in ("torch", "transformers", "deepspeed", "headrace._engine") if name in sys.modules])
"""
    assert run_python(code) == "[]\n"


def test_it_works_after_transformers_has_been_imported_without_deepspeed_and_reaches_children(llama, tmp_path):
    code = """
import subprocess, sys
sys.modules["deepspeed"] = None
from transformers.integrations import deepspeed as integration
del sys.modules["deepspeed"]
import headrace
headrace.enable("300KB", offload_dir="relative", exact=True)
assert integration.HfDeepSpeedConfig({"zero_optimization": {"stage": 3}}).is_zero3()
subprocess.run([sys.executable, "-c", sys.argv[1], sys.argv[2]], cwd="/", check=True)
"""
    child = """
import sys, transformers
store = transformers.AutoModel.from_pretrained(sys.argv[1]).norm.weight._cell.store
print(store.budget.bytes, store.offload_dir, store.exact)
"""
    assert run_python(code, child, llama, cwd=tmp_path) == f"300000 {tmp_path / 'relative'} True\n"


def under_exec(code, *options, **settings):
    return run_program("exec", *options, sys.executable, "-c", code, **settings)


def test_exec_imports_nothing_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the user'")
    code = "import sys; print(getattr(sys.modules.get('sitecustomize'), 'OWNER', None), sys.path[1:])\n"
    code += "print([name for name in sys.modules if name.startswith(('headrace', 'torch'))])"
    for environment in (os.environ, os.environ | {"PYTHONPATH": str(tmp_path)}):
        done = under_exec(code, env=environment)
        assert (done.stdout, done.stderr) == (run_python(code, env=environment), "")
    assert done.stdout.startswith("the user")


def test_exec_passes_its_options_on_and_stands_in_for_deepspeed(tmp_path):
    code = "import importlib.metadata as m, os; print(m.version('deepspeed')); import deepspeed\n"
    code += "print(deepspeed.__name__, [os.environ['HEADRACE_ENABLE_' + x] for x in ('IO', 'OFFLOAD_DIR', 'BUDGET')])"
    inner = ["--io", "direct", "--offload-dir", "a b;$c"]
    done = under_exec(code, "--budget", "25%", PROGRAM, "exec", *inner, cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "0.20.4+headrace",
        f"headrace.compat.deepspeed {['direct', f'{tmp_path}/a b;$c/', '25%']}",
    ], done.stderr


@pytest.mark.parametrize("command", [["exec", "--budget", "1GB"], ["launch", "--no-python"]])
@pytest.mark.parametrize("mark", [[], ["--"]])
def test_the_commands_words_stay_its_own(command, mark):
    words = ["-h", "--", "[1,2]", "--budget", "run", "", "a 'b'"]
    assert run_program(*command, *mark, "printf", "%s|", *words).stdout == "|".join([*words, ""])


def test_exec_is_the_command_itself():
    assert under_exec("raise SystemExit(7)").returncode == 7
    code = "import time; print(flush=True); time.sleep(60)"
    with subprocess.Popen([PROGRAM, "exec", sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "nothing to run"),
        (["--budget", "lots", "true"], 2, "lots"),
        (["--storage-dtype", "int64", "true"], 2, "int64"),
        (["--bugdet", "1GB", "true"], 2, "'--bugdet' is not an option"),
        (["no-such-command\x1b[2J"], 127, "cannot be run"),
        ([__file__], 126, "Put 'python' before"),
    ],
)
def test_exec_explains_mistakes(words, status, message):
    done = run_program("exec", *words)
    assert (done.returncode, message in done.stderr, "\x1b" in done.stderr) == (status, True, False)


def test_an_inherited_flag_that_is_neither_1_nor_0_is_refused():
    done = under_exec("import deepspeed", env=os.environ | {"HEADRACE_ENABLE_EXACT": "true"})
    assert (done.returncode, "HEADRACE_ENABLE_EXACT is 'true'. Set it to 1 or 0." in done.stderr) == (1, True)


def test_a_python_without_headrace_runs_plainly_and_says_so(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "diffusers.py").write_text("print('imported')")
    done = run_program("exec", tmp_path / "bare/bin/python", "-c", "import diffusers", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "imported\n")
    assert "has no headrace, so nothing is streamed" in done.stderr
