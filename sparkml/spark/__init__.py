"""Spark sessions and jobs, and all that differs between kinds of cluster."""
