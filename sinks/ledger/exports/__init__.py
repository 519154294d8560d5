"""The ledger as files for other tools. Each format is written in batches, from one snapshot."""
