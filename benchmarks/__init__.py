"""Benchmarks against the peers and the machine's limits. Run them with `make bench`."""
