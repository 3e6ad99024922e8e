"""`headrace chat`, through a pipe and in a terminal, and the options that it shares with `run`."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios

import pyte
import pytest
import torch
import transformers
from PIL import Image

import headrace
from headrace.generating.entry import Options, generate_for
from headrace.generating.job import Listener
from headrace.generating.requests import Encoded
from support.chatting import plain_answer, save_chat_model, turns
from support.models import PROGRAM, run_program, transformers_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def test_turns_commands_and_mistakes_through_a_pipe(folder, tmp_path):
    (tmp_path / "taken").write_text("mine")
    (tmp_path / "other.json").write_text(json.dumps(turns("w30", "w31"), indent=2), "utf-16")
    lines = [
        "\ufeffw5 w6",
        "",
        '"""w7',
        "",
        'w8"""',
        "/save taken",
        "/save 'a b.json'",
        "/save a b.json",
        "/clear",
        "w5 w6",
        "/oops",
    ]
    lines += [
        "/load taken",
        "/load other.json",
        "w9",
        "/load a b.json",
        "/clear it",
        '"""/System w12',
        'w13"""',
        "w10",
        "/speed",
        "/exit",
        "w11",
    ]
    done = run_program("chat", folder, "--system", "w20", "--max-new-tokens", 5, input="\r\n".join(lines), cwd=tmp_path)
    first = plain_answer(folder, turns("w5 w6", system="w20"), 5)
    second = plain_answer(folder, turns("w5 w6", first, "w7 w8", system="w20"), 5)
    loaded = [turns("w30", "w31", "w9"), turns("w5 w6", first, "w7 w8", second, "w10", system="w12\nw13")]
    assert done.stdout.splitlines() == [first, second, first, *(plain_answer(folder, chat, 5) for chat in loaded)]
    saved = {"version": 1, "messages": turns("w5 w6", first, "w7\n\nw8", second, system="w20")}
    assert (json.loads((tmp_path / "a b.json").read_text()), (tmp_path / "taken").read_text()) == (saved, "mine")
    assert re.search(
        r"'taken' exists.*no command /oops.*'taken' is not JSON.*5 tokens, .* tokens/s", done.stderr, re.DOTALL
    )
    assert done.returncode == 1


def test_a_full_context_forgets_the_oldest_turns(folder):
    texts = [" ".join([word] * count) for word, count in (("w5", 900), ("w6", 700), ("w8", 2100), ("w7", 300))]
    done = run_program("chat", folder, "--max-new-tokens", 3, input="\n".join(texts))
    _, second, third = done.stdout.splitlines()
    assert third == plain_answer(folder, turns(texts[1], second, texts[3]), 3)
    assert re.search(r"limit is 2048\. Shorten it.*no longer sees the first 2 messages", done.stderr, re.DOTALL)


class Terminal:
    """Shows what a terminal would, and answers the program's questions about its cursor."""

    def __init__(self, *arguments, cwd):
        self.own, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 200, 120, 0, 0))
        self.screen = pyte.Screen(120, 200)
        self.screen.write_process_input = self.type
        self._stream, streams = pyte.ByteStream(self.screen), dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = ["setsid", "--ctty", PROGRAM, *map(str, arguments)]
        self.process = subprocess.Popen(command, cwd=cwd, env=os.environ | {"TERM": "xterm"}, **streams)
        os.close(theirs)

    def type(self, keys):
        os.write(self.own, keys.encode())

    def expect(self, pattern):
        while not re.search(pattern, text := "\n".join(map(str.rstrip, self.screen.display)).rstrip(), re.DOTALL):
            assert select.select([self.own], [], [], 120)[0], text
            self._stream.feed(os.read(self.own, 65536))
        return text


def test_editing_history_pasting_and_ctrl_c_in_a_terminal(tmp_path):
    """The model answers with one word, which would clear the screen. Its answer to w9 never ends."""
    chain = [[[4, 290], 50.0], [[290, 291], 50.0], [[9, 4, 8], 99.0], [[8, 8], 99.0]]
    save_chat_model(tmp_path, more_words=["\x1b[2J"], specials=["<end>"], sequence_bias=chain, eos_token_id=291)
    terminal = Terminal("chat", tmp_path, "--draft", "none", "--budget", "300KB", cwd=tmp_path)
    try:
        terminal.expect(r">>>$")
        left, up, paste = "\x1b[D", "\x1b[A", "\x1b[200~{}\x1b[201~".format
        for count, keys in enumerate(
            [f"w57{left}{left}6\x05\x7f", f"{up} w6", paste("w10\r/clear\r") + "w11\x1b\rw12"], 1
        ):
            terminal.type(keys + "\r")
            assert "Ctrl-D leaves" in terminal.expect(rf"(\\x1b\[2J.*){{{count}}}>>>$")
        terminal.type("never sent\x03")
        terminal.expect(r"never sent\n>>>$")
        terminal.type("w9\r")
        terminal.expect("w8 w8")
        terminal.type("\x03")
        terminal.expect(r"w8.*\n>>>$")
        terminal.type("w5\r")
        terminal.expect(r">>> w5\n\\x1b\[2J\n>>>$")
        terminal.type("/sa\t")
        terminal.expect(r"/save$")
        terminal.type(" chat.json\r")
        terminal.expect(r"Saved 10 messages.\n>>>$")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.own)
    texts = [each["content"] for each in json.loads((tmp_path / "chat.json").read_text())["messages"]]
    assert texts[::2] == ["w65", "w65 w6", "w10\n/clear\nw11\nw12", "w9", "w5"]
    assert 2 <= len(texts[7].split()) < 1900


def test_run_takes_a_system_prompt_sampling_limits_and_stop_strings(folder):
    options = {"temperature": 1.5, "top_p": 0.7, "top_k": 9, "seed": 3, "max_new_tokens": 12}
    (whole,) = headrace.generate(headrace.load(folder), [turns("w5", system="w6")], **options)
    flags, stop = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()], whole.text.split()[6]
    done = run_program("run", "--stop", stop, "--stop", "[a,b]", folder, "--prompt", "w5", "--system", "w6", *flags)
    assert done.stdout == whole.text.partition(stop)[0] + "\n"


def test_pictures_reach_a_vision_language_model(tmp_path):
    template = (
        "{% for turn in messages %}{% for part in turn.content %}{{ part.text or '<image>' }} {% endfor %}{% endfor %}"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_chat_model(tmp_path / "text", specials=["<image>"]))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=8, initializer_range=1.0, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers_model("llama")[0].config, image_token_id=290
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    resizing = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(resizing, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    upright = Image.fromarray(torch.randint(256, (32, 48, 3), dtype=torch.uint8).numpy())
    (exif := Image.Exif())[0x0112] = 6  # A camera that was held on its side.
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    Image.new("RGBA", (40, 40)).save(tmp_path / "b.png")
    inputs = processor(
        text="<image> <image> w5", images=[upright, Image.new("RGB", (40, 40), "white")], return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=8)[0, -8:].tolist()
    options = ["--prompt", "w5", "--budget", "400KB", "--max-new-tokens", 8, "--json"]
    done = run_program("run", tmp_path, "--image", "a.png", "--image", "b.png", *options, cwd=tmp_path)
    assert json.loads(done.stdout)["token_ids"] == expected

    # Equal tokens with other pictures share no cache.
    prompts = [Encoded(inputs.input_ids[0].tolist(), {"pixel_values": sign * inputs.pixel_values}) for sign in (1, -1)]
    results = {}
    generate_for(
        headrace.load(tmp_path),
        prompts,
        Options(tokenizer, 8, "auto", 0, None, None, (), None),
        Listener(results.__setitem__),
    )
    other = model.generate(inputs.input_ids, pixel_values=-inputs.pixel_values, max_new_tokens=8)[0, -8:].tolist()
    assert (results[0].token_ids, results[1].token_ids, other != expected) == (expected, other, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--image", "config.json"], "cannot be read as a picture"),
        (["run", "--top-p", "1.5"], "--top-p"),
        (["run", "--stop", ""], "stop string is empty"),
        pytest.param(["run", "--image", "a.png"], "takes no pictures", marks=pytest.mark.exhaustive),
        pytest.param(["run", "--system", "w5"], "no chat template", marks=pytest.mark.exhaustive),
        (["chat"], "no chat template"),
    ],
)
def test_what_a_model_cannot_do_is_explained(words, cause, tmp_path):
    Image.new("RGB", (4, 4)).save(save_chat_model(tmp_path, template=None) / "a.png")
    done = run_program(*words, ".", cwd=tmp_path, input="")
    assert (done.returncode, cause in done.stderr, done.stdout) == (2, True, "")
