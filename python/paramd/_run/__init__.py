"""paramd-run: torchrun with a cluster, and with restarts at the last committed step."""
