"""Benchmarks, run by `make bench`. Peers are measured in the same run, interleaved, and compared as ratios."""
