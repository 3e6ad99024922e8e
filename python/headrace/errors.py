"""Everything that headrace raises. Each message gives the cause and the remedy."""


class HeadraceError(Exception):
    """The base of headrace's own errors."""


class CheckpointError(HeadraceError, OSError):
    """A file is missing or broken, does not match the model, changed while in use, or cannot be written."""


class BudgetError(HeadraceError):
    """The work does not fit. The message names the weight and the smallest budget that would do."""


class ArgumentError(HeadraceError, ValueError):
    """An argument makes no sense."""


class UnknownArgumentError(ArgumentError, TypeError):
    """Nothing takes an argument of this name."""


class PipelineFoundError(CheckpointError):
    """A whole diffusers pipeline is where one model was looked for."""


class RangeError(HeadraceError, IndexError):
    """A row number, such as a token id, lies outside its table."""


def describe(error: BaseException) -> str:
    """Another library's error, on one printable line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {' '.join(lines[:2])}"[:400].rstrip(". :")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
