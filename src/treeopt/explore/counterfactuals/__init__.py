"""`counterfactuals`: for each row of a table, the least change that reaches a target."""
