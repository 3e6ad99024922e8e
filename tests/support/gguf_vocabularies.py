"""Tiny vocabularies, as GGUF metadata."""

from gguf import TokenType

PAD, BOS, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)


def prefixed(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def special_ids():
    return prefixed(padding_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)


def byte_characters():
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


def byte_level(size, merges=("Ġ t", "h e", "Ġt he", "i l", "il l", "Ġ m", "Ġm ill"), pre="gpt-2"):
    """Three control tokens, the bytes, what the merges make, and unused tokens up to `size`."""
    normal = [*byte_characters(), *(merge.replace(" ", "") for merge in merges)]
    unused = [f"[PAD{id}]" for id in range(3 + len(normal), size)]
    types = [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * len(normal) + [TokenType.UNUSED] * len(unused)
    return special_ids() | prefixed(
        model="gpt2",
        pre=pre,
        tokens=["<|pad|>", "<|start|>", "<|end|>", *normal, *unused],
        token_type=[*map(int, types)],
        merges=list(merges),
    )


def of_sentencepiece(processor, model):
    """What llama.cpp's converter records of a SentencePiece model. `model` is "llama" for BPE and "t5" for unigrams."""
    ids = range(processor.vocab_size())
    tests = {TokenType.UNKNOWN: processor.is_unknown, TokenType.CONTROL: processor.is_control}
    tests |= {TokenType.BYTE: processor.is_byte, TokenType.NORMAL: lambda id: True}
    return prefixed(
        model=model,
        tokens=[processor.id_to_piece(id) for id in ids],
        scores=[processor.get_score(id) for id in ids],
        token_type=[next(int(kind) for kind, test in tests.items() if test(id)) for id in ids],
    )


def of_tokenizer_json(description, pre):
    """What it records of a byte-level tokenizer.json."""
    added = {token["content"]: token for token in description["added_tokens"]}
    ids = description["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {text: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED for text, token in added.items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in description["model"]["merges"]]
    types = [int(kinds.get(token, TokenType.NORMAL)) for token in tokens]
    return prefixed(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges)
