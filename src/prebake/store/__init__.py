"""What a dataset is on disk or in a bucket: shards, their index, the packing of rows and the manifest."""
