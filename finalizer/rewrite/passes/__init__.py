"""One pass a file. `finalizer.rewrite.pipeline` lists them in order."""
