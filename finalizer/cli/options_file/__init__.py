"""`[tool.finalizer]`: options from a file, which become words of the command line."""
