"""Numbered versions: the gate, the upload, the history and rollback."""
