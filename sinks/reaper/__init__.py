"""Carries out the decisions of the actions topic."""
