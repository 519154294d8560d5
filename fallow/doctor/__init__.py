"""`fallow doctor`: checks each source and permission, and says what to change. It changes nothing itself."""
