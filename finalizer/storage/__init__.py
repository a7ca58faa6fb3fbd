"""SavedModels, checkpoints and version folders on disk."""
