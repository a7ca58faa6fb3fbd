"""Seeded requests, made from what a graph does with its inputs."""
