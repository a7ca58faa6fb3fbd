"""Keras files and MLflow folders, wherever a SavedModel is taken."""
