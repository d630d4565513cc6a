"""Lets torch.compile trace parameters that are on the shards, and fetches them block by block."""
