"""`fallow explain`."""
