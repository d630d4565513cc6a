"""Runs at the start of each Python that a test starts, since conftest.py puts it on PYTHONPATH.

At its default threshold, the garbage collector takes a third of the time of importing Transformers.
"""

import gc

gc.set_threshold(50_000, 20, 100)
