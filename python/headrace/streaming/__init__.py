"""Handle tensors: parameters whose values rest in a WeightStore."""
