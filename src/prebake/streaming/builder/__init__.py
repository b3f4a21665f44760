"""The background process that builds a stream's shards into its cache."""
