"""The fp64 oracle, and `moekern check`. They need no torch."""
