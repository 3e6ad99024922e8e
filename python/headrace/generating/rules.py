"""A model's generation configuration, as transformers' own `generate` would apply it."""

import contextlib
import dataclasses
import math
import numbers
import warnings
from typing import Any, NamedTuple

import torch

from headrace._native import engine
from headrace.errors import ArgumentError, describe


class Prepared(NamedTuple):
    """What `generate` has made ready by the time that it would begin to decode."""

    ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    keywords: dict[str, Any]


def prepare(model: Any, ids: torch.Tensor, **options: Any) -> Prepared:
    from transformers import GenerationMixin

    def capture(
        model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **rest: Any
    ) -> Prepared:
        return Prepared(input_ids, logits_processor, stopping_criteria, generation_config, rest)

    # One text is made for each prompt, its cache grows as needed, and its length and stop strings are watched here.
    fixed = {"num_beams": 1, "num_return_sequences": 1, "cache_implementation": None, "max_length": None}
    with contextlib.ExitStack() as stack:
        if ids.device != model.device:  # Logits processors work on the host, of which transformers 5.17 warns.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "You are calling .generate.. with the `input_ids`")
        prepared: Prepared = GenerationMixin.generate(
            model, ids, custom_generate=capture, **fixed, stop_strings=None, **options
        )
    return prepared


@dataclasses.dataclass
class Rules:
    """One request's logits processors, and its stopping criteria other than length and the end tokens."""

    processors: Any
    criteria: list[Any]

    def scores(self, start: list[int], new: list[int], logits: torch.Tensor) -> torch.Tensor:
        if not self.processors:
            return logits
        scores: torch.Tensor = self.processors(torch.tensor([start + new]), logits[None].clone())
        return scores.float().contiguous()

    def says_stop(self, start: list[int], new: list[int]) -> bool:
        return any(bool(criterion(torch.tensor([start + new]), None)) for criterion in self.criteria)


def _check(name: str, value: object, kind: type, least: float, most: float, wanted: str) -> None:
    number: Any = value
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not least <= number <= most):
        raise ArgumentError(f"{name} is {engine.printable(repr(value))}. Give {wanted}.")


def check_count(name: str, value: object) -> None:
    _check(name, "None" if value is None else value, numbers.Integral, 1, 2**62, "a whole number from 1 on")


class Sampling:
    """How the tokens of one call are chosen."""

    def __init__(self, model: Any, temperature: Any, top_p: Any, top_k: Any, seed: Any) -> None:
        _check("temperature", temperature, numbers.Real, 0, math.nextafter(math.inf, 0), "0, or a number above it")
        _check("top_p", top_p, numbers.Real, 0, 1, "a number from 0 to 1")
        _check("top_k", top_k, numbers.Integral, 0, 2**62, "a whole number, or 0 for no limit")
        _check("seed", seed, numbers.Integral, -(2**63), 2**64 - 1, "a whole number of 64 bits")
        self._model, self._seed = model, seed
        # Dividing by less would overflow, and the result is greedy all the same.
        self.options: dict[str, Any] = {"do_sample": bool(temperature) and temperature > 1e-20}
        if self.options["do_sample"]:
            self.options["temperature"] = float(temperature)
            self.options |= {} if top_p is None else {"top_p": float(top_p)}
            self.options |= {} if top_k is None else {"top_k": int(top_k)}
        prepared = self._prepare([0], 1 << 30)  # So long that no least length is beyond it.
        ends = prepared.config.eos_token_id
        self.end_tokens: list[int] = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        self.decoder_start: list[int] = prepared.ids[0].tolist() if model.config.is_encoder_decoder else []
        rules = self._rules_in(prepared)
        self._for_all = None if rules.processors or rules.criteria else rules

    def noise_key(self, ids: list[int]) -> int | None:
        if not self.options["do_sample"]:
            return None
        seed = torch.randint(2**62, (), device="cpu") if self._seed is None else self._seed
        return engine.noise_key(int(seed) % 2**64, ids)

    def rules(self, ids: list[int], most_new_tokens: int, for_draft: bool = False) -> Rules:
        # These two keep state from one token to the next, which a draft that is taken back would spoil.
        left_out = {"guidance_scale": None, "watermarking_config": None} if for_draft else {}
        return self._for_all or self._rules_in(self._prepare(ids, most_new_tokens, **left_out))

    def _prepare(self, ids: list[int], most_new_tokens: int, **options: Any) -> Prepared:
        from transformers.modeling_outputs import BaseModelOutput

        tensor = torch.tensor([ids], device="cpu")
        if self._model.config.is_encoder_decoder:  # Given some outputs, the encoder is not run.
            options["encoder_outputs"] = BaseModelOutput(torch.empty(1, len(ids), 0, device="cpu"))
        try:
            return prepare(self._model, tensor, max_new_tokens=most_new_tokens, **self.options, **options)
        except (ValueError, TypeError) as error:
            raise ArgumentError(
                f"transformers refuses the model's generation configuration ({describe(error)}). Correct it."
            ) from error

    @staticmethod
    def _rules_in(prepared: Prepared) -> Rules:
        from transformers import EosTokenCriteria, MaxLengthCriteria

        others = [each for each in prepared.criteria if not isinstance(each, MaxLengthCriteria | EosTokenCriteria)]
        return Rules(prepared.processors, others)
