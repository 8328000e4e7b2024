"""One module per parallel mode, each applied to a model from outside."""
