"""Builds a transformers tokenizer from a GGUF file's metadata.

A file records less than a tokenizer.json does. What it leaves out is filled in as llama.cpp fills it in.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from headrace.errors import HeadraceError, describe
from headrace.loading.gguf_pre_tokenizers import BY_ARCHITECTURE, PRE_TOKENIZERS
from headrace.loading.gguf_vocabulary import PREFIX, Kind, Vocabulary, quoted

_SPACE = "\u2581"  # SentencePiece's stand-in for a space.
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_T5_SENTINELS = 100
# Finding a token's merges takes time in the square of its length, and so does not suit text of any length.
_LONGEST_PIECE = 512


@dataclasses.dataclass
class _Recipe:
    """A tokenizer's parts, and its defaults for what the file does not say."""

    model: Any
    normalizers: list[Any]
    pre_tokenizer: Any
    decoders: list[Any]
    special_ids: dict[str, int] = dataclasses.field(default_factory=dict)
    adds_bos: bool = False
    adds_eos: bool = False


def _byte_level(vocabulary: Vocabulary) -> _Recipe:
    name = vocabulary.get(PREFIX + "pre", str, "default")
    if name == "default" and (name := BY_ARCHITECTURE.get(vocabulary.architecture, "")) == "":
        raise vocabulary.error("the file does not name its pre-tokenizer, which says how text is cut into words")
    if (pre := PRE_TOKENIZERS.get(name)) is None:
        raise vocabulary.error(f"its pre-tokenizer {quoted(name)} is not one of {', '.join(sorted(PRE_TOKENIZERS))}")
    ids = vocabulary.ids()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _Recipe(
        models.BPE(ids, vocabulary.merges(ids), ignore_merges=pre.whole_words),
        [normalizers.NFC()] if vocabulary.flag("normalizer.nfc", pre.composes) else [],
        pre_tokenizers.Sequence([*cuts, to_bytes]),
        [decoders.ByteLevel()],
        adds_bos=pre.adds_bos,
    )


def _merges_by_score(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, and the leftmost among equals."""
    tokens, scores = vocabulary.tokens, vocabulary.scores()
    normal = [id for id, kind in enumerate(vocabulary.kinds) if kind == Kind.NORMAL]
    # A file made from a tokenizer.json has one score throughout, and its tokens are in the order of their merges.
    has_scores = len({scores[id] for id in normal}) > 1
    # Older Gemma files spell their user-defined runs of spaces so that only merges can make them.
    normal += [id for id, kind in enumerate(vocabulary.kinds) if kind == Kind.USER_DEFINED and _SPACE in tokens[id]]
    # Runs of spaces have equal scores. Trying the longest first makes a run grow from its left.
    ordered = sorted(normal, key=lambda id: (-scores[id], -len(tokens[id]))) if has_scores else normal
    merges = []
    for token in map(tokens.__getitem__, ordered):
        if len(token) > _LONGEST_PIECE:
            raise vocabulary.error(f"the token {quoted(token)} is longer than {_LONGEST_PIECE} characters")
        for cut in range(len(token) - 1, 0, -1):
            if (left := ids.get(token[:cut])) is not None and (right := ids.get(token[cut:])) is not None:
                merges.append((tokens[left], tokens[right]))
    return merges


def _piece_decoders(has_prefix: bool) -> list[Any]:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return [*steps, decoders.Strip(" ", left=1)] if has_prefix else steps


def _sentencepiece(vocabulary: Vocabulary) -> _Recipe:
    ids, unknown = vocabulary.ids(), vocabulary.special_id("unknown", 0)
    unk_token = None if unknown is None else vocabulary.tokens[unknown]
    model = models.BPE(ids, _merges_by_score(vocabulary, ids), unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    has_prefix = vocabulary.flag("add_space_prefix", not vocabulary.architecture.startswith("gemma"))
    scheme = vocabulary.get(PREFIX + "metaspace.prepend_scheme", str, "")
    steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    pre_tokenizer = None
    if has_prefix and scheme in ("first", "always"):
        pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    elif has_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    special_ids = {"unknown": 0, "bos": 1, "eos": 2}
    return _Recipe(model, steps, pre_tokenizer, _piece_decoders(has_prefix), special_ids, adds_bos=True)


def _restore_sentinels(vocabulary: Vocabulary) -> None:
    """T5's marks for blanks follow its SentencePiece model, last first, and a file has mere padding in their place."""
    unused = [id for id, token in enumerate(vocabulary.tokens) if token == f"[PAD{id}]"]
    if len(unused) >= _T5_SENTINELS and not any("<extra_id_" in token for token in vocabulary.tokens):
        for number, id in enumerate(reversed(unused[:_T5_SENTINELS])):
            vocabulary.tokens[id], vocabulary.kinds[id] = f"<extra_id_{number}>", Kind.CONTROL


def _unigram(vocabulary: Vocabulary) -> _Recipe:
    if (unknown := vocabulary.special_id("unknown", 2)) is None:
        raise vocabulary.error("it has no token for unknown text")
    _restore_sentinels(vocabulary)
    pieces = list(zip(vocabulary.tokens, vocabulary.scores(), strict=True))
    steps: list[Any] = [normalizers.Precompiled(charsmap)] if (charsmap := vocabulary.charsmap()) else []
    if vocabulary.flag("remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    steps.append(normalizers.Replace(" ", _SPACE))
    if has_prefix := vocabulary.flag("add_space_prefix", False):
        steps.append(normalizers.Prepend(_SPACE))
    model = models.Unigram(pieces, unknown, byte_fallback=Kind.BYTE in vocabulary.kinds)
    special_ids = {"padding": 0, "eos": 1, "unknown": 2}
    return _Recipe(model, steps, None, _piece_decoders(has_prefix), special_ids, adds_eos=True)


_RECIPES = {"gpt2": _byte_level, "llama": _sentencepiece, "t5": _unigram}


def _roles(vocabulary: Vocabulary, recipe: _Recipe) -> dict[str, str]:
    roles = {}
    for name, role in _ROLES.items():
        id = vocabulary.special_id(name, recipe.special_ids.get(name))
        # Some files name an ordinary character for a role that the model lacks. It would be lost in decoding.
        if id is not None and (len(vocabulary.tokens[id]) > 1 or vocabulary.kinds[id] != Kind.NORMAL):
            roles[role] = vocabulary.tokens[id]
    return roles


def _whole_tokens(vocabulary: Vocabulary, with_roles: Collection[str]) -> list[Any]:
    """The tokens that are found in the text before the rest is cut up."""
    # Phi-3's marks swallow the white space after them, such as the line breaks of its chat template.
    strips = (vocabulary.architecture, vocabulary.model) == ("phi3", "llama")
    return [
        AddedToken(
            token,
            special=kind != Kind.USER_DEFINED or token in with_roles,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)
        if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED) or token in with_roles
    ]


def _build(vocabulary: Vocabulary) -> Any:
    if vocabulary.model not in _RECIPES:
        raise vocabulary.error(f"its model {quoted(vocabulary.model)} is not one of {', '.join(_RECIPES)}")
    for step in ("normalizer.lowercase", "normalizer.strip_accents"):
        if vocabulary.flag(step, False):
            raise vocabulary.error(f"{PREFIX}{step} is not supported")
    recipe = _RECIPES[vocabulary.model](vocabulary)
    # The constructor copies its tokenizer by way of JSON, which doubles the memory. So it gets an empty one.
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        chat_template=vocabulary.chat_templates(),
        model_max_length=vocabulary.get(f"{vocabulary.architecture}.context_length", int, 0) or None,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )
    backend = tokenizer.backend_tokenizer
    backend.model, backend.pre_tokenizer = recipe.model, recipe.pre_tokenizer
    backend.normalizer = normalizers.Sequence(recipe.normalizers) if recipe.normalizers else None
    backend.decoder = decoders.Sequence(recipe.decoders)
    roles = _roles(vocabulary, recipe)
    backend.add_tokens(_whole_tokens(vocabulary, roles.values()))
    for role, token in roles.items():
        setattr(tokenizer, role, token)
    for role, default in (("bos_token", recipe.adds_bos), ("eos_token", recipe.adds_eos)):
        if vocabulary.flag(f"add_{role}", default):
            if role not in roles:
                raise vocabulary.error(f"every text needs a {role}, and {PREFIX}{role}_id names none")
            setattr(tokenizer, f"add_{role}", True)
    return tokenizer


def tokenizer_from(metadata: Mapping[str, Any], label: str) -> "transformers.PreTrainedTokenizerFast":
    """`metadata` maps a file's keys to plain values and lists of them. `label` names the file in errors.

    A chat template is only stored here: transformers renders it, in its sandbox.
    """
    vocabulary = Vocabulary(metadata, label)
    try:
        return _build(vocabulary)
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise vocabulary.error(describe(error)) from error
