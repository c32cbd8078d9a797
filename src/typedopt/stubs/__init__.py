"""Typed facades for the parts of our dependencies that ship no types.

Each `.py` file re-exports some names, and the `.pyi` file beside it declares them.
"""
