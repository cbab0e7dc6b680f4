"""Small models, and the oracles that the tests compare treeopt with."""
