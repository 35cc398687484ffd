"""A table of images flows one way: it is read, its columns are found, and its rows are made into items."""
