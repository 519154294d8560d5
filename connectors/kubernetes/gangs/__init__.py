"""Gang schedulers. Each has an adapter that puts its PodGroups and queues in neutral terms."""
