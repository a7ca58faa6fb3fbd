"""A stand-in for TF Serving, for development and checks: its gRPC API over a session."""
