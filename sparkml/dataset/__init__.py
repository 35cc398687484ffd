"""A prepared dataset: its manifest, and the readers of its shards."""
