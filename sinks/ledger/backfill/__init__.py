"""Books history in the ledger: the time that nobody watched, and what a live run missed."""
