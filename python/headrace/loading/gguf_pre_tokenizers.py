"""How a byte-level vocabulary cuts text into words. A GGUF file records only a name for it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    adds_bos: bool = False  # The default, for a file that does not say.
    composes: bool = False  # The same, for whether text is first put into Unicode's form NFC.


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES = {
    "gpt-2 phi-2 mpt olmo mellum granite-docling": PreTokenizer((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), composes=True),
    "stablelm2 megrez": PreTokenizer((_words(_DIGIT),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _NAMES.items() for name in names.split()}

# Files from before the name was recorded, of the architectures whose models all have the same one.
BY_ARCHITECTURE = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen2moe": "qwen2"}
