"""The models that the benchmarks time, a file for each family."""
