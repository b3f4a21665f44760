"""What a dataset is on disk or in a bucket: shards, layouts and the manifest."""
