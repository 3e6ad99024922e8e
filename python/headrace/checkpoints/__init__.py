"""Checkpoints as dictionaries of tensors, and saving models."""
