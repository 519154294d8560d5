"""What the dashboard remembers of the topics. Each part may be told the same twice, and in any order."""
