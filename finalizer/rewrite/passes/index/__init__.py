"""Approximate nearest-neighbour search in place of a brute-force top-k, on request."""
