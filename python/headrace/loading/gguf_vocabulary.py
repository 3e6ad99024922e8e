"""The tokenizer's part of a GGUF file's metadata, checked as it is read."""

import enum
import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from headrace._native import engine
from headrace.errors import CheckpointError

Value = TypeVar("Value")

PREFIX = "tokenizer.ggml."
_NO_TOKEN = (-1, 2**32 - 1)


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def quoted(text: str) -> str:
    return repr(text[:60])


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _stays_in_bounds(charsmap: bytes) -> bool:
    """A character map is a trie's size in bytes, the trie as a double array, and the text that its leaves index."""
    size = int.from_bytes(charsmap[:4], "little")
    text = charsmap[4 + size :]
    if not size or size % 4 or not text:
        return False
    units = struct.unpack_from(f"<{size // 4}I", charsmap, 4)
    for position, unit in enumerate(units):
        if unit >> 31 and position:
            continue  # A leaf is reached only from its parent.
        children = position ^ (unit >> 10 << (8 if unit & 0x200 else 0))
        if children | 0xFF >= len(units):
            return False
        if unit & 0x100:
            start = units[children] & 0x7FFFFFFF
            if start >= len(text) or text[start] & 0xC0 == 0x80:
                return False
    return True


class Vocabulary:
    """Raises CheckpointError for whatever the `tokenizers` library would misread, or would panic on."""

    def __init__(self, metadata: Mapping[str, Any], label: str) -> None:
        self._metadata, self._label = metadata, label
        self.architecture = self.get("general.architecture", str, "")
        self.model = self.get(PREFIX + "model", str, "none")
        if self.model in ("none", "no_vocab"):
            raise self.error("the file has none")
        # A token without text cannot be told from another such, and no text is encoded as it.
        self.tokens = [token or f"[EMPTY_{id}]" for id, token in enumerate(self.array("tokens", str))]
        if len(set(self.tokens)) < len(self.tokens):
            raise self.error(f"the token {quoted(Counter(self.tokens).most_common(1)[0][0])} is listed twice")
        has_kinds = PREFIX + "token_type" in metadata
        self.kinds: list[int] = [*self._per_token("token_type", int)] if has_kinds else [Kind.NORMAL] * len(self.tokens)
        if strange := set(self.kinds) - {0, *Kind}:
            raise self.error(f"{min(strange)} is not a type of token")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The tokenizer of {engine.printable(self._label)} cannot be read: {engine.printable(problem)}. Use "
            "AutoTokenizer.from_pretrained with the repository that the file was converted from."
        )

    def get(self, key: str, expected: type[Value], default: Value) -> Value:
        value = self._metadata.get(key, default)
        if type(value) is not expected:
            raise self.error(f"{key} is of type {type(value).__name__}, not {expected.__name__}")
        if isinstance(value, str) and not _is_unicode(value):
            raise self.error(f"{key} is not UTF-8")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self.get(PREFIX + name, bool, default)

    def array(self, name: str, *expected: type) -> list[Any]:
        values = self._metadata.get(PREFIX + name)
        if not isinstance(values, list) or not values or not set(map(type, values)) <= set(expected):
            raise self.error(f"{PREFIX}{name} is missing, or is not an array of {expected[0].__name__}")
        if str in expected and not all(map(_is_unicode, values)):
            raise self.error(f"{PREFIX}{name} has text that is not UTF-8")
        return values

    def _per_token(self, name: str, *expected: type) -> list[Any]:
        values = self.array(name, *expected)
        if len(values) != len(self.tokens):
            raise self.error(f"{PREFIX}{name} has {len(values):,} entries for {len(self.tokens):,} tokens")
        return values

    def ids(self) -> dict[str, int]:
        return {token: id for id, token in enumerate(self.tokens)}

    def scores(self) -> list[float]:
        scores = self._per_token("scores", float, int)
        if not all(map(math.isfinite, scores)):
            raise self.error(f"{PREFIX}scores has a value that is not finite")
        return scores

    def merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        pairs = []
        for merge in self.array("merges", str):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise self.error(f"the merge {quoted(merge)} is not two tokens that make a third")
            # Sharing the vocabulary's strings halves the memory that a large list takes.
            pairs.append((self.tokens[ids[left]], self.tokens[ids[right]]))
        return pairs

    def special_id(self, role: str, default: int | None) -> int | None:
        key = f"{PREFIX}{role}_token_id"
        id = self.get(key, int, -1 if default is None else default)
        if id in _NO_TOKEN:
            return None
        if not 0 <= id < len(self.tokens):
            raise self.error(f"{key} is {id:,}, but there are {len(self.tokens):,} tokens")
        return id

    def charsmap(self) -> bytes | None:
        """SentencePiece's compiled rules for normalizing text."""
        if not self._metadata.get(PREFIX + "precompiled_charsmap"):
            return None
        charsmap = bytes(byte & 0xFF for byte in self.array("precompiled_charsmap", int))
        if not _stays_in_bounds(charsmap):
            raise self.error(f"{PREFIX}precompiled_charsmap is damaged")
        return charsmap

    def chat_templates(self) -> str | dict[str, str] | None:
        key = "tokenizer.chat_template"
        names = [each.removeprefix(f"{key}.") for each in self._metadata if each.startswith(f"{key}.")]
        # Saving a tokenizer makes a file of each name.
        if strange := [name for name in names if not (name.isascii() and name.replace("_", "a").isalnum())]:
            raise self.error(f"{quoted(strange[0])} is not a name for a chat template")
        named, default = {name: self.get(f"{key}.{name}", str, "") for name in names}, self.get(key, str, "")
        return named | {"default": default} if named and default else named or default or None
