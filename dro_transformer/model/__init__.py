"""The trained Transformer: predictions, risk, provenance and its file."""
