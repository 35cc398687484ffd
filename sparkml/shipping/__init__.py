"""Gets the user's code to the executors, and tells when it has changed."""
