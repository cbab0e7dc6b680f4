"""The mixed-integer back ends."""
