"""A base folder and its numbered versions."""
