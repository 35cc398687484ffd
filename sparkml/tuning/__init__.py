"""`tune`: joins a search, the cluster that runs it, its trainer and MLflow."""
