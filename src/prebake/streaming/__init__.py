"""Rows from shards that are built just ahead of the reader."""
