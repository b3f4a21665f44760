"""Plan the tasks, build each unit into a shard, and publish the manifest."""
