"""Drawing results with matplotlib, which is imported on first use."""
