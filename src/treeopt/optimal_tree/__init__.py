"""Training the provably best classification tree of a given depth."""
