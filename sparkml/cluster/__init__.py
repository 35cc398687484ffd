"""Runs work on Spark: sessions, slots, the mailbox, trial processes and GPUs. It knows nothing of models."""
