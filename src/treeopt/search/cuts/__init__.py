"""The linear relaxation with clique and odd-cycle cuts."""
