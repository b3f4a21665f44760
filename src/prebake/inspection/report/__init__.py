"""`prebake report`: one page about a dataset, made from its stored counts and a bounded sample of its shards."""
