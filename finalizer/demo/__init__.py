"""`finalizer demo`: train a recommender, export it, check it and time it."""
