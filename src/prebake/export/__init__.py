"""A prepared dataset in the formats that other trainers read. Internal: the interface is `prebake export`."""
