"""`allocate`: one decision for each row of a table, under limits on totals over all rows."""
