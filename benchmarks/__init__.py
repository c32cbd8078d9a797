"""typedopt beside its fastest peers and the memory floor: `python -m benchmarks --help`.

To add a suite, put a module in `suites/` with a docstring and a function `tables(options)` that
yields `Table`s. `suites/stack.py` is a short one. To add an optimizer, add a row to
`suites/rules.py`.
"""
