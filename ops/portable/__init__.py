"""Fast operators in plain PyTorch, for every device."""
