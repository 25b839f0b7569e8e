"""The code behind `./dev`. Only header.py needs more than Python's standard library."""
