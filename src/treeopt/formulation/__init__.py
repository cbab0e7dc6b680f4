"""Mišić's mixed-integer model of a problem, as sparse arrays."""
