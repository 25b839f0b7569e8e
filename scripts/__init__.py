"""The code behind `./dev`. It needs only Python's standard library."""
