"""The chart, against a real control plane and stand-ins for nodes. Run this folder by itself."""
