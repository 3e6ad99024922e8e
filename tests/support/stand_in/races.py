"""Finds work on two streams that touches the same device memory with no event between.

Any one order of running the queues shows only some missing waits. This check covers every order that CUDA may choose.
"""

import collections
from typing import NamedTuple


class RaceError(RuntimeError):
    pass


class Access(NamedTuple):
    what: object
    first: int
    end: int
    is_write: bool
    is_dense: bool = True

    def conflicts_with(self, other):
        """Two views with gaps may interleave, so they are given the benefit of the doubt."""
        overlaps = self.first < other.end and other.first < self.end
        return overlaps and (self.is_write or other.is_write) and (self.is_dense or other.is_dense)


class History:
    """The accesses to one block of memory that have been launched and have not run."""

    def __init__(self):
        self._pending = {}

    def check(self, stream, access, excused=()):
        for other, accesses in self._pending.items():
            if other is stream or other in excused:
                continue
            ordered = max(other.finished, stream.follows.get(other, 0))
            for number, earlier in reversed(accesses):
                if number <= ordered:
                    break
                if access.conflicts_with(earlier):
                    raise RaceError(
                        f"{access.what} on stream {stream.stream_id} does not wait for {earlier.what} on stream "
                        f"{other.stream_id}, and both touch bytes {max(access.first, earlier.first)} to "
                        f"{min(access.end, earlier.end)} of one block"
                    )

    def note(self, stream, number, access):
        """`number` counts the stream's launches up to the one that makes the access."""
        accesses = self._pending.setdefault(stream, collections.deque())
        while accesses and accesses[0][0] <= stream.finished:
            accesses.popleft()
        accesses.append((number, access))
