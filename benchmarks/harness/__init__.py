"""Run benchmarks in turns, each in a process of its own, so that noise meets all alike."""
