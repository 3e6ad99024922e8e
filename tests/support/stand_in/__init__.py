"""The parts of the stand-in accelerator. Tests import `support.devices`, which puts them in place."""
