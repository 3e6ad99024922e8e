"""How fast a command generated, and what it read."""

import time
from typing import Any

from headrace._native import engine


class Report:
    """Call `note_pass` with 0 just before the first pass, and after each with the number of tokens that it gave."""

    def __init__(self, budget: engine.Budget) -> None:
        self._budget = budget
        self.passes, self.tokens = -1, 0
        self._bytes_before = self._first_tokens = 0
        self._start = self._first = self._last = time.perf_counter()

    def note_pass(self, tokens: int) -> None:
        self._last = time.perf_counter()
        self.passes += 1
        if self.passes == 0:
            self._start, self._bytes_before = self._last, self._budget.stats().bytes_read
        if self.tokens == 0:
            self._first, self._first_tokens = self._last, tokens
        self.tokens += tokens

    def figures(self) -> dict[str, Any]:
        """They count the prompt's passes too, and what the draft and the KV cache read."""
        return {
            "passes": self.passes,
            "tokens_per_pass": self.tokens / max(self.passes, 1),
            "bytes_read_per_token": (self._budget.stats().bytes_read - self._bytes_before) // max(self.tokens, 1),
        }

    def closing_line(self, stats: Any) -> str:
        later, wait = self.tokens - self._first_tokens, self._first - self._start
        rate = later / (self._last - self._first) if later else self.tokens / wait if self.tokens else 0
        size, figures = engine.format_size, self.figures()
        return (
            f"{self.tokens} tokens, {rate:.1f} tokens/s (first after {wait:.2f} s) | "
            f"{self.passes} passes, {figures['tokens_per_pass']:.1f} tokens a pass | "
            f"peak {size(stats.peak_bytes)} of a {size(stats.budget_bytes)} budget "
            f"(process: {size(engine.peak_process_bytes())}) | "
            f"read {size(stats.bytes_read)}, {size(figures['bytes_read_per_token'])} a token"
        )
