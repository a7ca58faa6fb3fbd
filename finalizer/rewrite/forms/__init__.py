"""Recognises a computation, such as a matmul or a layer norm, in any of its spellings."""
