"""The command line, under accelerate's module names."""
