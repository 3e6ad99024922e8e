"""What the suites share: child processes, the page cache, the disk's limit and the report."""

import json
import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("HEADRACE_BENCH_DATA", ROOT / "build" / "bench"))


def in_new_process(function, *arguments, environment=None):
    """Calls a module-level function in a fresh interpreter. Arguments and result cross as JSON."""
    command = [sys.executable, "-m", "benchmarks.harness", function.__module__, function.__name__]
    child = subprocess.run(
        [*command, json.dumps(arguments, default=str)],
        cwd=ROOT,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    if child.returncode != 0:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{child.stderr[-4000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def drop_from_page_cache(folder):
    """Pages that a process has mapped stay, as they would under memory pressure only if they were in use."""
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(folder):
    chunk = bytearray(8 << 20)
    for path in files_in(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(chunk):
                pass


def touch_free_memory(size):
    """A virtual machine's host takes back pages that stay free for seconds, and supplies them again at under 1 GB/s.

    Using them just before a timed allocation keeps that cost from whichever side happens to run after a pause.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def disk_bandwidth(folder):
    """Bytes a second of direct reads into huge pages: the best of several numbers of threads."""
    request = 4 << 20
    path = max(files_in(folder), key=lambda path: path.stat().st_size)
    size = path.stat().st_size // request * request
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    best = 0.0
    for threads in (1, 2, 4, 8):
        memory = mmap.mmap(-1, threads * request, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)

        def read_share(index, memory=memory, threads=threads):
            target = memoryview(memory)[index * request : (index + 1) * request]
            for offset in range(index * request, size, threads * request):
                os.preadv(descriptor, [target], offset)

        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(read_share, range(threads)))
            best = max(best, size / (time.perf_counter() - start))
    os.close(descriptor)
    return best


def disk_write_bandwidth(folder, size=1 << 30):
    """Bytes a second of direct writes over a file that is there already: the best of several numbers of threads."""
    request = 4 << 20
    memory = mmap.mmap(-1, request, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(request))
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, size)
    best = 0.0
    for threads in (4, 1, 2, 4, 8):
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda offset: os.pwrite(descriptor, memory, offset), range(0, size, request)))
            best = max(best, size / (time.perf_counter() - start))
    os.close(descriptor)
    return best


def import_now(*names):
    """These packages import a name when it is first looked up. Passing it here keeps that out of a measurement."""


def bytes_from_disk():
    """What this process has had the disk read, for its maps too."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def memory_field(name):
    """Bytes in a field of /proc/self/status, such as VmRSS or VmHWM."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024


# The labels and texts of the figures of the run in progress.
reported = []


def chosen_parts(names, parts):
    """The functions that a suite's `parts` has under these names, or all of them if there are no names."""
    if unknown := sorted(set(names) - parts.keys()):
        raise SystemExit(f"This suite has no part called {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    return [parts[name] for name in names or parts]


def figure(label, text):
    reported.append((label, text))
    print(f"{label:<63} {text}", flush=True)


def target(label, measured, *, at_least=None, at_most=None, unit="x"):
    """Prints a measurement beside its target. A miss is reported, not raised: timings are noisy."""
    met = measured >= at_least if at_most is None else measured <= at_most
    goal = f">= {at_least:g}" if at_most is None else f"<= {at_most:g}"
    figure(label, f"{measured:.2f}{unit}  (target {goal}{unit}: {'met' if met else 'MISSED'})")


if __name__ == "__main__":
    import importlib

    module, name, arguments = sys.argv[1:]
    print("\n" + json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
