"""What a search tries, what it stops, and its record. None of it knows of Spark."""
