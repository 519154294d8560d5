"""Books the cloud's bill in the place of rate cards and list prices, and says what did not match."""
