"""From a solver's cells back to the user's ranges and a tidy input."""
