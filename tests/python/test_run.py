"""`headrace run`."""

import json
import os
import shutil
import signal
import subprocess

import peft
import pytest
import torch
import transformers

from support import quantized_models
from support.generating import byte_tokenizer
from support.models import PROGRAM, run_program, transformers_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model's folder")
    transformers_model("llama")[0].save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def greedy(folder, text, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer(text).input_ids])
    new = transformers_model("llama")[0].generate(prompt, max_new_tokens=count)[0, prompt.shape[1] :].tolist()
    return new, tokenizer.decode(new)


def test_json_holds_the_greedy_tokens_of_the_chat_turn(folder):
    prompt = 'é "$(echo)" a=b'
    done = run_program("run", folder, "--prompt", prompt, "--budget", "100KB", "--max-new-tokens", 9, "--json")
    result = json.loads(done.stdout)
    assert (result["token_ids"], result["text"]) == greedy(folder, f"Q: {prompt} A:", 9)
    assert result["stats"]["bytes_read"] > result["stats"]["budget_bytes"] == 100_000
    assert (result["finish_reason"], result["tokens_per_pass"]) == ("length", 9 / result["passes"])
    assert 100_000 < result["bytes_read_per_token"] <= result["stats"]["bytes_read"] / 9
    assert done.returncode == 0


def test_each_line_of_a_file_gets_a_result_and_a_bad_one_is_named(folder, tmp_path):
    lines = [
        {"prompt": "é\nb", "id": 2**70 + 1},
        {"prompt": "x" * 3000},
        {"messages": [{"role": "user", "content": "hi"}]},
        [5, 6, 999],
    ]
    (path := tmp_path / "prompts").write_text("\r\n".join([*map(json.dumps, lines), "", "{oops"]), "utf-16")
    done = run_program("run", folder, "--prompts", path, "--max-new-tokens", 7, "--draft", folder)
    results = {each["line"]: each for each in map(json.loads, done.stdout.splitlines())}
    assert {line: each["index"] for line, each in results.items()} == {1: 0, 2: 1, 3: 2, 4: 3, 6: 4}
    assert (results[1]["token_ids"], results[1]["text"], results[1]["id"]) == (
        *greedy(folder, "Q: é\nb A:", 7),
        2**70 + 1,
    )
    assert results[3]["token_ids"] == greedy(folder, "Q: hi A:", 7)[0]
    for line, cause in ((2, "limit is 2048"), (4, "the token 999"), (6, "JSON is broken")):
        assert cause in results[line]["error"]
        assert f"headrace: line {line}: {results[line]['error']}\n" in done.stderr
    assert done.returncode == 1


def test_a_job_that_is_killed_has_written_what_was_finished(folder):
    """The second prompt leaves room for three tokens."""
    command = [
        PROGRAM,
        "run",
        folder,
        "--prompts",
        "-",
        "--no-chat-template",
        "--max-new-tokens",
        "2000",
        "--budget",
        "1MB",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(b"a\n" + b"b" * 2045)
        process.stdin.close()
        first = json.loads(process.stdout.readline())
        process.kill()
        assert process.stdout.read() == b""
    assert (first["line"], first["token_ids"]) == (2, greedy(folder, "b" * 2045, 3)[0])


def test_an_adapter_is_applied_and_the_tokenizer_is_its_base_models(folder, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=64, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
    tuned.save_pretrained(tmp_path)
    prompt = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)("Q: hi A:").input_ids])
    wanted = tuned.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    done = run_program("run", folder, "--adapter", tmp_path, "--prompt", "hi", "--max-new-tokens", 6, "--json")
    assert json.loads(done.stdout)["token_ids"] == wanted != greedy(folder, "Q: hi A:", 6)[0]


def test_a_quantized_checkpoint(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    plain = quantized_models.checkpoint("mixtral gptq", tmp_path)
    prompt = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)("Q: hi A:").input_ids])
    done = run_program("run", tmp_path, "--prompt", "hi", "--max-new-tokens", 6, "--exact", "--json")
    wanted = plain.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    assert json.loads(done.stdout)["token_ids"] == wanted


def test_text_is_printable_and_the_summary_goes_to_standard_error(folder):
    done = run_program("run", folder, "--prompt", "-", "--no-chat-template", "--max-new-tokens", 60, input="hello")
    text = greedy(folder, "hello", 60)[1]
    assert any(ord(c) < 32 and c not in "\n\t" for c in text)
    assert not any(ord(c) < 32 and c not in "\n\t" for c in done.stdout)
    remaining = iter(done.stdout)
    assert all(c in remaining for c in text if c.isprintable())
    assert done.stderr.startswith("60 tokens, ")
    assert all(words in done.stderr for words in ("tokens/s", "tokens a pass", "peak", "budget", "read", "a token"))


@pytest.mark.parametrize(
    ("data", "as_argument"),
    [(text.encode(encoding), False) for text, encoding in [("é", "utf-16"), ("a b", "utf-16-le"), ("a b", "utf-16-be")]]
    + [("café".encode("cp1252"), as_argument) for as_argument in (False, True)],
)
def test_a_prompt_that_is_not_utf8_is_refused(folder, data, as_argument):
    command = [PROGRAM, "run", folder, "--prompt", data if as_argument else "-"]
    done = subprocess.run(command, input=data, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.startswith(b"headrace: The prompt is not UTF-8")


def test_a_folder_and_a_prompt_as_other_systems_write_them(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "mod\udce8le")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (copy / name).write_text((copy / name).read_text("utf-8"), "utf-16")
    command = [PROGRAM, "run", "~/mod\udce8le", "--prompt", "-", "--max-new-tokens", "5", "--json"]
    options = {"input": "é".encode("utf-8-sig"), "env": os.environ | {"HOME": str(tmp_path)}}
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, **options)
    assert json.loads(done.stdout)["token_ids"] == greedy(folder, "Q: é A:", 5)[0]


def test_ctrl_c_stops_it_without_a_traceback(folder):
    command = [PROGRAM, "run", folder, "--max-new-tokens", "2000", "--budget", "70KB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1] == b""
    assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", "plenty"], "'plenty'"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--budget", "1KB"], "smallest budget"),
        (["--prompts", "/nowhere"], "/nowhere cannot be read"),
        (["--prompts", "-", "--prompt", "a"], "excludes"),
        (["--draft", "./nowhere"], "The draft"),
        (["--variant", "fp16"], "no variant 'fp16'"),
    ],
)
def test_bad_arguments_get_one_line(folder, arguments, cause):
    done = run_program("run", folder, *arguments, "--json")
    assert done.returncode > 0
    assert done.stdout == ""
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("kind", "cause"), [(None, "does not exist"), ("gpt2", "tokenizer"), ("vit", "not continue text")]
)
def test_unusable_models_get_one_line(kind, cause, tmp_path):
    if kind:
        transformers_model(kind)[0].save_pretrained(tmp_path / "model")
    done = run_program("run", tmp_path / "model")
    assert done.returncode > 0
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
