"""Looks at a finished model: benchmarks, and generation."""
