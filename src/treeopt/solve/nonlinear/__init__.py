"""The solver of problems whose rows have operations; see docs/search.md."""
