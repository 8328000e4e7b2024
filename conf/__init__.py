"""The YAML tree and its typed schema. Nothing here imports torch."""
