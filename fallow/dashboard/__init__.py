"""The dashboard: its pages, and the JSON API under them."""
