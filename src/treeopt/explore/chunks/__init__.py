"""What the functions share that solve one problem for each row of a table, a chunk at a time."""
