"""Tokenizers built from GGUF metadata, against SentencePiece and the tokenizers that the files were made from."""

import base64
import io
import json
import random
from pathlib import Path

import huggingface_hub
import jinja2
import pytest
import sentencepiece
import tokenizers
import transformers

import headrace
from headrace.loading.gguf_tokenizer import tokenizer_from
from support import gguf_files
from support.gguf_vocabularies import CHAT_TEMPLATE, byte_level, of_sentencepiece, of_tokenizer_json, prefixed
from support.models import run_python

PROSE = (Path(__file__).parents[2] / "benchmarks" / "perplexity.txt").read_text()
WORDS = [
    *PROSE.split()[:200],
    *" \n\t",
    "  ",
    "    ",
    "\r\n",
    "1",
    "2048",
    "3.14159",
    "I'M",
    "we'll",
    "é",
    "ﬁ",
    "水車",
    "🌊",
]
CHAT = [{"role": "user", "content": "Is the mill turning?"}, {"role": "assistant", "content": "Since 1850."}]


def texts(count=300):
    generator = random.Random(0)
    mixed = (
        generator.choice(["", " "]).join(generator.choices(WORDS, k=generator.randrange(12))) for _ in range(count)
    )
    return ["", " ", "  the", "the  ", PROSE[:1500], *mixed]


def through_a_file(metadata, folder, architecture="llama"):
    return headrace.load_tokenizer(gguf_files.write(folder / "t.gguf", architecture, metadata))


def trained(**options):
    model, lines = io.BytesIO(), [*PROSE.splitlines(), *(f"{' ' * (n % 9)}the mill" for n in range(200))]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, num_threads=1, **options
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def like_llama(**options):
    verbatim = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return trained(
        model_type="bpe", byte_fallback=True, allow_whitespace_only_pieces=True, vocab_size=600, **verbatim | options
    )


def assert_same(tokenizer, processor, before=(), after=()):
    for text in texts():
        ids = processor.encode(text)
        assert tokenizer.encode(text) == [*before, *ids, *after], text
        if processor.unk_id() not in ids:
            assert tokenizer.decode([*before, *ids, *after], skip_special_tokens=True) == processor.decode(ids)


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("has_scores", [True, False])
def test_llama_is_sentencepiece(has_scores, tmp_path):
    metadata = of_sentencepiece(processor := like_llama(), "llama")
    metadata |= {} if has_scores else prefixed(scores=[-1000.0] * 600)
    assert_same(through_a_file(metadata, tmp_path), processor, before=[1])


@pytest.mark.parametrize("space", [" ", "▁"])
def test_gemma_has_no_prefix_and_runs_of_spaces_as_tokens(space, tmp_path):
    processor = like_llama(add_dummy_prefix=False, user_defined_symbols=["\n", "<table>", "▁▁", "▁▁▁"])
    metadata = of_sentencepiece(processor, "llama")
    metadata["tokenizer.ggml.token_type"][3:7] = [4] * 4
    metadata["tokenizer.ggml.tokens"][5:7] = [2 * space, 3 * space]
    tokenizer = through_a_file(metadata, tmp_path, "gemma2")
    assert tokenizer.encode("the<table>\n   mill")[1:] == processor.encode("the<table>\n   mill")
    if space == " ":
        assert_same(tokenizer, processor, before=[1])


def test_what_follows_a_control_token():
    metadata = of_sentencepiece(like_llama(control_symbols=["<|end|>"]), "llama")
    text = "the<|end|>\n<|end|>the"
    assert pieces(tokenizer_from(metadata, "t"), text) == ["▁the", "<|end|>", "▁", "<0x0A>", "<|end|>", "▁the"]
    phi3 = tokenizer_from(metadata | {"general.architecture": "phi3"}, "t")
    assert phi3.encode(text) == phi3.encode("the<|end|><|end|>the")
    first = tokenizer_from(metadata | {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "t")
    assert pieces(first, "the<|end|> the") == ["▁the", "<|end|>", "▁the"]


@pytest.mark.parametrize(("prefix", "trims"), [(True, True), (False, True), (True, False)])
def test_t5_is_sentencepiece(prefix, trims, tmp_path):
    options = {"add_dummy_prefix": prefix, "remove_extra_whitespaces": trims, "normalization_rule_name": "identity"}
    processor = trained(model_type="unigram", vocab_size=180, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, **options)
    metadata = of_sentencepiece(processor, "t5") | prefixed(add_space_prefix=prefix, remove_extra_whitespaces=trims)
    tokenizer = through_a_file(metadata, tmp_path, "t5")
    assert_same(tokenizer, processor, after=[1])
    assert tokenizer(["", "the"], padding=True).input_ids[0][:2] == [1, 0]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "M", " McCoy", " ", " 12345", "!/", "\n"]),
        ("smollm", ["I", "'", "M", " McCoy", "  ", *"12345", "!/", "\n"]),
        ("llama-bpe", ["I", "'M", " McCoy", " ", " ", "123", "45", "!/\n"]),
        ("qwen2", ["I", "'M", " McCoy", " ", " ", *"12345", "!/\n"]),
        ("tekken", ["I", "'M", " Mc", "Coy", " ", " ", *"12345", "!/\n"]),
        ("gpt-4o", ["I'M", " Mc", "Coy", " ", " ", "123", "45", "!/\n"]),
    ],
)
def test_words_are_cut_as_the_file_names(pre, words):
    text, cutter = "".join(words), tokenizer_from(byte_level(300, pre=pre), "t").backend_tokenizer.pre_tokenizer
    assert [text[start:end] for _, (start, end) in cutter.pre_tokenize_str(text)] == words


def test_defaults_follow_the_pre_tokenizer_and_the_file_overrides_them():
    def built(pre, **keys):
        return tokenizer_from(byte_level(300, ("t h", "h e", "t he"), pre) | prefixed(**keys), "t")

    assert (pieces(built("gpt-2"), "the"), pieces(built("llama-bpe"), "the")) == (["th", "e"], ["the"])
    assert (built("gpt-2").encode(""), built("llama-bpe").encode("")) == ([], [1])
    assert built("llama-bpe", add_bos_token=False, add_eos_token=True).encode("") == [2]
    assert built("qwen2").encode("e\u0301") == built("qwen2").encode("é") != built("gpt-2").encode("e\u0301")
    comma = built("qwen2", bos_token_id=3 + ord(","), padding_token_id=2**32 - 1)
    assert (comma.bos_token, comma.pad_token) == (None, None)
    assert comma.decode(comma.encode("a,b"), skip_special_tokens=True) == "a,b"


def test_control_tokens_are_special_and_user_defined_ones_only_whole():
    metadata = byte_level(300)
    metadata["tokenizer.ggml.tokens"][-2:] = ["<｜tool▁call｜>", "<think>"]
    metadata["tokenizer.ggml.token_type"][-2:] = [3, 4]
    tokenizer, text = tokenizer_from(metadata, "t"), "<｜tool▁call｜><think> the<|end|>"
    assert (tokenizer.encode(text), len(tokenizer)) == ([298, 299, 261, 2], 300)
    assert tokenizer.decode([298, 299, 261, 2]) == text
    assert tokenizer.decode([298, 299, 261, 2], skip_special_tokens=True) == "<think> the"
    assert 297 not in tokenizer.encode("[PAD297]")


def test_named_chat_templates_and_saving(tmp_path):
    templates = {"tokenizer.chat_template": CHAT_TEMPLATE, "tokenizer.chat_template.tool_use": "{{ tools | length }}"}
    tokenizer = through_a_file(byte_level(300, pre="llama-bpe") | templates | {"llama.context_length": 77}, tmp_path)
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        text = each.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
        assert text == "<|start|>user\nIs the mill turning?<|end|><|start|>assistant\n"
        assert each.apply_chat_template(CHAT, tools=[{}, {}], tokenize=False) == "2"
        assert dict(each(" the<|end|>")) == {"input_ids": [1, 261, 2], "attention_mask": [1, 1, 1]}
        assert (each.model_max_length, each.pad_token_id) == (77, 0)


@pytest.mark.parametrize("way", ["cycler.__init__.__globals__.os.mkdir", "lipsum.__globals__['os'].mkdir"])
def test_a_chat_template_cannot_leave_the_sandbox(way, tmp_path):
    template = f"{{{{ {way}('{tmp_path}/escaped') }}}}"
    tokenizer = tokenizer_from(byte_level(300) | {"tokenizer.chat_template": template}, "t")
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(CHAT)
    assert not any(tmp_path.iterdir())


def replaced(key, index, value):
    values = byte_level(300)[f"tokenizer.ggml.{key}"]
    values[index] = value
    return prefixed(**{key: values})


T5 = prefixed(model="t5", scores=[-1.0] * 300)
FAULTS = {
    "the file has none": prefixed(model=None),
    "'bert' is not one of": prefixed(model="bert"),
    r"'\\x1b\[2J' is not one of": prefixed(pre="\x1b[2J"),
    "does not name its pre-tokenizer": prefixed(pre=None),
    "model is of type int": prefixed(model=3),
    "tokens is missing": prefixed(tokens=None),
    "tokens is missing, or is not an array of str": prefixed(tokens=[1, 2]),
    "tokens has text that is not UTF-8": replaced("tokens", 290, "\udcff"),
    "'a' is listed twice": replaced("tokens", 290, "a"),
    "token_type has 2 entries for 300": prefixed(token_type=[1, 1]),
    "9 is not a type": replaced("token_type", 5, 9),
    "merges is missing": prefixed(merges=None),
    "merge 'x y' is not": replaced("merges", 0, "x y"),
    "merge 'xy' is not": replaced("merges", 0, "xy"),
    "eos_token_id is 300": prefixed(eos_token_id=300),
    "bos_token_id names none": prefixed(bos_token_id=None, add_bos_token=True),
    "add_bos_token is of type str": prefixed(add_bos_token="false"),
    "lowercase is not supported": {"tokenizer.ggml.normalizer.lowercase": True},
    "scores is missing": prefixed(model="llama"),
    "not finite": prefixed(model="llama", scores=[float("nan")] * 300),
    "longer than 512": T5 | prefixed(model="llama") | replaced("tokens", 50, "a" * 10**6),
    "charsmap is damaged": T5 | prefixed(precompiled_charsmap=[255] * 40),
    "precompiled_charsmap is damaged": T5 | prefixed(precompiled_charsmap=[4, 0, 0, 0, 0, 252, 255, 0, 97, 0]),
    "chat_template is of type list": {"tokenizer.chat_template": ["a"]},
    "not a name for a chat template": {"tokenizer.chat_template.../../up": "a"},
}


@pytest.mark.parametrize("problem", FAULTS)
def test_what_cannot_be_read_is_refused_with_the_remedy(problem):
    metadata = {key: value for key, value in (byte_level(300) | FAULTS[problem]).items() if value is not None}
    with pytest.raises(headrace.CheckpointError, match=f"of mill.gguf .*{problem}.*converted from") as caught:
        tokenizer_from(metadata, "mill.gguf")
    assert str(caught.value).isprintable()


@pytest.mark.exhaustive
def test_the_gguf_package_is_not_needed():
    code = """
import json, sys
sys.modules["gguf"] = None
from headrace.loading.gguf_tokenizer import tokenizer_from
print(tokenizer_from(json.load(sys.stdin), "t").encode(" the"))
"""
    assert run_python(code, input=json.dumps(byte_level(300))) == "[261]\n"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("openai-community/gpt2", "gpt-2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        # Its files name "refact", which also cuts at digits. This tokenizer.json does not.
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2", marks=pytest.mark.exhaustive),
    ],
)
def test_real_byte_level_tokenizers(name, pre):
    # The reference is the repository's own description: transformers' classes replace its pre-tokenizer with theirs.
    path = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    exact, original = tokenizers.Tokenizer.from_file(str(path)), transformers.AutoTokenizer.from_pretrained(name)
    metadata = of_tokenizer_json(json.loads(path.read_text()), pre) | prefixed(eos_token_id=original.eos_token_id)
    tokenizer = tokenizer_from(metadata | {"tokenizer.chat_template": original.chat_template or ""}, name)
    for text in [*texts(), *(f"a {token}{token}\nb" for token in original.get_added_vocab())]:
        assert tokenizer.encode(text) == exact.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    if original.chat_template:
        assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


@pytest.mark.hub
def test_real_t5_with_its_character_map_and_sentinels(tmp_path):
    name = "google/flan-t5-small"
    processor = sentencepiece.SentencePieceProcessor(huggingface_hub.hf_hub_download(name, "spiece.model"))
    description = json.loads(Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).read_text())
    charsmap = base64.b64decode(description["normalizer"]["normalizers"][0]["precompiled_charsmap"])
    metadata = of_sentencepiece(processor, "t5")
    metadata |= prefixed(add_space_prefix=True, remove_extra_whitespaces=True, precompiled_charsmap=charsmap)
    for id in range(32000, 32128):
        for key, value in prefixed(tokens=f"[PAD{id}]", scores=-10000.0, token_type=5).items():
            metadata[key].append(value)
    tokenizer, blanks = through_a_file(metadata, tmp_path, "t5"), "The <extra_id_0> turns <extra_id_99>."
    assert_same(tokenizer, processor, after=[1])
    assert tokenizer.encode(blanks) == transformers.AutoTokenizer.from_pretrained(name).encode(blanks)
