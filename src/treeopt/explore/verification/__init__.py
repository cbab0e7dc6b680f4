"""Questions about two inputs of one model: `sensitivity` and `monotonicity`."""
