"""A cluster's past, read from Prometheus and written as an ordinary recording."""
