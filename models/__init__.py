"""Stock transformers models: family descriptions, building, loading and export."""
