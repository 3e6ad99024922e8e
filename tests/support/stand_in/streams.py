"""Streams and events. Work runs as late as CUDA allows: when the host waits for it, or for what follows it."""

import collections
import itertools
import threading
import time

import torch

from support.stand_in.exclusive import exclusive

TYPE, COUNT = "toy", 2
# CUDA too makes the host wait once it is far ahead.
_LONGEST_QUEUE = 4096
# Asking is not waiting, but a loop that only asks must end.
_QUERIES_UNTIL_DONE = 200

_numbers = itertools.count(1)
_busy = set()  # A stream's work outlives the last reference to it.
_faults = []


class _Current(threading.local):
    def __init__(self):
        self.index, self.streams, self.outer = 0, {}, []


current = _Current()


def index_of(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is not None and index >= COUNT:
        raise RuntimeError(f"invalid device ordinal {index}")
    return current.index if index is None or index < 0 else index


def report_later(error):
    """For a fault that is found where nothing can be raised. The next wait raises it."""
    _faults.append(error)


class Stream:
    def __init__(self, device=None, *, priority=0):
        self.device_index, self.stream_id, self.priority = index_of(device), next(_numbers), priority
        self.launched = self.finished = 0
        # For each other stream, how many of its launches come before whatever this one launches next.
        self.follows = {}
        self._queue, self._asked = collections.deque(), None

    @property
    def device(self):
        return torch.device(TYPE, self.device_index)

    def launch(self, work):
        with exclusive():
            self._queue.append(work)
            self.launched += 1
            _busy.add(self)
            if len(self._queue) > _LONGEST_QUEUE:
                self.run_until(self.launched - _LONGEST_QUEUE // 2)

    def run_until(self, count):
        with exclusive():
            while self.finished < count:
                work = self._queue.popleft()
                self.finished += 1
                try:
                    work()
                except Exception as error:
                    report_later(RuntimeError(f"device-side failure on {self.device}: {error}"))
            if not self._queue:
                _busy.discard(self)

    def wait_until(self, count):
        self.run_until(count)
        if _faults:
            first = _faults[0]
            _faults.clear()
            raise first

    def synchronize(self):
        self.wait_until(self.launched)

    def query(self):
        if self._asked is None or self._asked.count != self.launched:
            self._asked = self.record_event()
        return self._asked.query()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        other, count = event.stream, event.count
        if other is None or other is self:
            return
        with exclusive():
            for stream, number in (*event.follows.items(), (other, count)):
                self.follows[stream] = max(number, self.follows.get(stream, 0))
            if other.finished < count:
                self.launch(lambda: other.run_until(count))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def is_capturing(self):
        return False

    def __enter__(self):
        current.outer.append((current.index, current_stream(self.device_index)))
        set_stream(self)
        return self

    def __exit__(self, *_):
        index, stream = current.outer.pop()
        set_stream(stream)
        current.index = index


class Event:
    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self.stream, self.count, self.follows = None, 0, {}
        self._is_timed, self._queries, self._seconds = enable_timing, 0, None

    @property
    def device(self):
        return self.stream and self.stream.device

    def record(self, stream=None):
        stream = stream or current_stream()
        with exclusive():
            if self._is_timed:
                stream.launch(lambda: setattr(self, "_seconds", time.perf_counter()))
            self.stream, self.count, self.follows, self._queries = stream, stream.launched, dict(stream.follows), 0

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def _is_done(self):
        with exclusive():
            return self.stream is None or self.stream.finished >= self.count

    def query(self):
        self._queries += 1
        if self._queries >= _QUERIES_UNTIL_DONE:
            self.synchronize()
        return self._is_done()

    def synchronize(self):
        if self.stream is not None:
            self.stream.wait_until(self.count)

    def elapsed_time(self, end):
        if not all(each._is_timed and each.stream and each._is_done() for each in (self, end)):
            raise RuntimeError("Both events must have timing enabled, be recorded and be completed")
        return 1e3 * (end._seconds - self._seconds)


_defaults = [Stream(index) for index in range(COUNT)]


def default_stream(device=None):
    return _defaults[index_of(device)]


def current_stream(device=None):
    index = index_of(device)
    return current.streams.get(index) or _defaults[index]


def set_stream(stream):
    current.index, current.streams[stream.device_index] = stream.device_index, stream


def synchronize(device=None):
    index = index_of(device)
    with exclusive():
        for stream in sorted(_busy | {_defaults[index]}, key=lambda each: -each.stream_id):
            if stream.device_index == index:
                stream.synchronize()


def finish_everything():
    with exclusive():
        for stream in list(_busy):
            stream.run_until(stream.launched)
