"""Reading LightGBM's models."""
