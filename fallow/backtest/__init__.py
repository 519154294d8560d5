"""`fallow backtest`: what sets of policies would have done over a stretch of history."""
