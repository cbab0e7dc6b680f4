"""Reading CatBoost models."""
