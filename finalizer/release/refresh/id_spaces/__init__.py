"""Finds the tables, vocabularies and tensors that share one numbering of ids."""
