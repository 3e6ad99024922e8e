"""PyTorch's products, on the engine's memory. The binding calls these for products with many rows."""

import torch

# Its memory, rows, columns and row stride.
_Matrix = tuple[memoryview, int, int, int]


def _tensor(matrix: _Matrix, dtype: torch.dtype) -> torch.Tensor:
    memory, rows, columns, stride = matrix
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (stride, 1))


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def add_float32(x: _Matrix, weight: _Matrix, y: _Matrix, out_in: bool) -> None:
    inputs, matrix, sums = (_tensor(each, torch.float32) for each in (x, weight, y))
    sums.addmm_(inputs, matrix.t() if out_in else matrix)


def write_bfloat16(x: _Matrix, weight: _Matrix, y: _Matrix, out_in: bool, bias: _Matrix | None) -> None:
    inputs, matrix, outputs = (_tensor(each, torch.bfloat16) for each in (x, weight, y))
    if bias is None:
        torch.mm(inputs, matrix.t() if out_in else matrix, out=outputs)
    else:
        torch.addmm(_tensor(bias, torch.bfloat16), inputs, matrix.t() if out_in else matrix, out=outputs)
