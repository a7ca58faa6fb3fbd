"""What runs inside a training program: declarations, hooks, exporters and callbacks."""
