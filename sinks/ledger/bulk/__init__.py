"""The ledger as polars frames, for work that has too many entries to make a Python object of each."""
