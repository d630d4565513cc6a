import os

import torch

os.environ["HF_HUB_OFFLINE"] = "1"
# The models are tiny, and trainers share the cores with the daemons.
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
