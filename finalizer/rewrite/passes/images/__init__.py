"""Passes for the layout of images, and for the shapes of empty ones."""
