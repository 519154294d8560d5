"""What to change to cut the bill. One pure implementation serves replays, audits and a running Fallow."""
