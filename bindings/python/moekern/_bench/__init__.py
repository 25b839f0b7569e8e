"""The layer's benchmark, behind `moekern bench`."""
