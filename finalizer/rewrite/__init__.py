"""Passes over a graph and its lazily read weights."""
