"""Holds only what the pickles of the first release name."""
