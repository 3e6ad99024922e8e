"""Compiling a repeated block once."""
