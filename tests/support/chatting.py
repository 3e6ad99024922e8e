"""A small chat model whose tokens are the words w0 to w289, and a server for it on loopback."""

import contextlib
import subprocess
import types

import openai
import tokenizers
import torch
import transformers

from support.models import PROGRAM, transformers_model

ROLES = "{% for turn in messages %}{{ {'system': 'w2', 'user': 'w3'}.get(turn.role, 'w4') }} "
ROLES += "{{ turn.content }} {% endfor %}"


def save_chat_model(folder, template=ROLES + "w4", more_words=(), specials=(), **generation):
    """`more_words` and then `specials` get the ids from 290 on."""
    words = [*(f"w{number}" for number in range(290)), *more_words, *specials]
    words += [f"w{number}" for number in range(len(words), 300)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(specials))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)
    model = transformers_model("llama")[0]
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return folder


def plain_answer(folder, prompt, count):
    """The greedy answer that transformers alone gives to a chat or a text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = (tokenizer(prompt) if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt))["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :])


def turns(*texts, system=None):
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *chat] if system else chat


@contextlib.contextmanager
def serving(folder, log, *options, key="none", **popen):
    """Its standard error goes to the file `log`."""
    command = [PROGRAM, "serve", folder, "--port", "0", *map(str, options)]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, **popen) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, log.read_text()
            port = int(line.rpartition(":")[2].removesuffix("/v1\n"))
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120
            ) as client:
                yield types.SimpleNamespace(
                    process=process, port=port, client=client, name=str(folder), folder=folder, log=log
                )
        finally:
            process.kill()
