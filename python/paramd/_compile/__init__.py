"""Lets torch.compile trace parameters that are on the shards, and fetches them block by block.

tracing.py has Dynamo trace an attached parameter as an ordinary one. pieces.py cuts the graph into
a piece for each block, and backend.py compiles each distinct piece once. fetching.py fetches a
piece's weights as it runs, and again in backward.

Blocks between which a size that depends on data passes stay in one piece. With `backend="eager"`,
autocast's casts of the weights are held until backward.
"""
