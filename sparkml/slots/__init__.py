"""Slots: long-lived Spark tasks that each run one trial's process after another. They know nothing of models."""
