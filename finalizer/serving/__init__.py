"""The gRPC client, and the servers that a model is checked on."""
