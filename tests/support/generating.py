"""What the tests of `generate` share: transformers' own decoding as the reference, and control over the passes."""

import contextlib
import itertools
import types
from unittest import mock

import tokenizers
import torch
import transformers

import headrace
from headrace.generating import drafting, job, requests, runner
from support.models import assert_agrees, transformers_model


def random_prompts(*lengths, vocabulary=300):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, vocabulary, (length,), generator=generator).tolist() for length in lengths]


def byte_tokenizer(extra_words=44):
    """Its tokens are single bytes, so a model prints control characters and halves of letters."""
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(f"word{n}" for n in range(extra_words))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for turn in messages %}Q: {{ turn.content }}{% endfor %} A:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def saved_pair(folder, kind="llama", **options):
    """A plain model, and one that streams it from a folder that also has a tokenizer."""
    plain = transformers_model(kind)[0]
    plain.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return plain, headrace.load(folder, **options)


def plain_decoding(plain, prompt, count, **options):
    """The greedy tokens that follow one prompt, and the logits of each."""
    ids = torch.tensor([prompt], device=plain.device)
    options |= {"attention_mask": torch.ones_like(ids)} if runner.takes(plain, "attention_mask") else {}
    options |= {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    output = plain.generate(ids, max_new_tokens=count, **options)
    return output.sequences[0, -len(output.logits) :].tolist(), torch.cat(output.logits)


def assert_generates_as(plain, model, prompts, count, tolerance=1e-4, **options):
    """A small model's tokens depend little on its context, so the logits are compared too."""
    seen, choose = [[] for _ in prompts], requests.Request.choose

    def note(request, logits):
        seen[request.index].append(logits.clone())
        return choose(request, logits)

    with mock.patch.object(requests.Request, "choose", note):
        results = headrace.generate(model, prompts, max_new_tokens=count, **options)
    for prompt, result, logits in zip(prompts, results, seen, strict=True):
        wanted, wanted_logits = plain_decoding(plain, prompt, count)
        assert result.token_ids == wanted
        assert_agrees(torch.stack(logits), wanted_logits.cpu(), tolerance)
    return results


@contextlib.contextmanager
def clocks(pass_seconds=1.0, draft_seconds=0.0):
    """Each pass and each step of a draft model seems to take this long. By default every draft is worth checking."""

    def ticking(seconds):
        return types.SimpleNamespace(perf_counter=itertools.count(0.0, seconds).__next__)

    with (
        mock.patch.object(job, "time", ticking(pass_seconds)),
        mock.patch.object(drafting, "time", ticking(draft_seconds)),
    ):
        yield


def count_passes(model):
    """A list that grows by one with each of the model's passes."""
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    return passes


def prompt_rows(count):
    return mock.patch.object(runner, "_MOST_PROMPT_ROWS", count)


@contextlib.contextmanager
def rows_of_passes(model):
    """A list that gets the number of tokens in each of the model's passes."""
    rows = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].numel())):
        yield rows
