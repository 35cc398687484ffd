"""The verbs `predict` and `evaluate`."""
