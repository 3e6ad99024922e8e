"""What PyTorch's caches of compiled code know of headrace."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    """Those caches cannot see the code that turns a handle's operators into a graph, so their keys include this."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
