"""The consolidation fold and its parts."""
