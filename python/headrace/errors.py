"""Everything that headrace raises. Each message gives the cause and the remedy."""


class HeadraceError(Exception):
    """The base of headrace's own errors."""


class CheckpointError(HeadraceError, OSError):
    """A file is missing or broken, does not match the model, changed while in use, or cannot be written."""


class BudgetError(HeadraceError):
    """The work does not fit. The message names the weight and the smallest budget that would do."""


class ArgumentError(HeadraceError, ValueError):
    """An argument makes no sense."""


class RangeError(HeadraceError, IndexError):
    """A row number, such as a token id, lies outside its table."""
