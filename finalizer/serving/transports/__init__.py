"""How `Client` reaches a server: over gRPC or over REST."""
