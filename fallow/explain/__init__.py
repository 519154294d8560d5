"""What Fallow knows of a workload or a pod, for `fallow explain` and the dashboard alike."""
