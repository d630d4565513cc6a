"""The chart, against a real control plane and stand-ins for nodes. Run this folder by itself.

The API server and the controllers are real. Pods run as user 65532 on a read-only root, each in a
network of its own, over IPv4 and without a DNS cache. The stand-ins leave these out:
- There is no seccomp, and nothing is charged to a memory limit. SIGKILL stands in for an OOM kill.
- The NetworkPolicy is accepted but not enforced, and volumes are local directories.
- A lost node's links go down and its processes are killed, but no Node object is deleted.
"""
