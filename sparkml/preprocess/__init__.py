"""`prepare`: a source is read into items, the items are planned into shards, and Spark tasks write the shards."""
