"""The benchmark of moekern. `python -m bench --help` lists its options."""
