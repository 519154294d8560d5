"""The cost ledger: booking, correcting, closing, reporting and exporting it."""
