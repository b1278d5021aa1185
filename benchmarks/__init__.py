"""Perdure measured beside its peers. `make bench` runs this; docs/benchmarks.md explains it."""
