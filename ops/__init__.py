"""The operator registry, its backends, and all that knows which chip this is."""
