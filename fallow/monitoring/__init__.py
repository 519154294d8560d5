"""What a running Fallow says about itself: metrics, health and readiness."""
