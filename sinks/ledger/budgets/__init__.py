"""Monthly budgets: where each stands, where it is heading, and who is told."""
