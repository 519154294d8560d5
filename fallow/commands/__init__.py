"""Commands with options of their own. Each imports its work when it runs."""
