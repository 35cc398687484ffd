"""The `profile` verb: why a trial is slow."""
