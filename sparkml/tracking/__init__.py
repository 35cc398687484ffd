"""Copies a search's journal into MLflow. Nothing else imports MLflow, and only a process of its own does so here."""
