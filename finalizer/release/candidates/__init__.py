"""Searches among rewrites by building and checking candidate models."""
