"""Text from users, files and drivers, on its way to a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def shown(text: str) -> str:
    """Keeps lines and tabs, and nothing else that could drive a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
