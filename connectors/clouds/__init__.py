"""What the clouds sell: their GPU instance types, and the list prices of those."""
