"""The chart, against a real control plane and a stand-in for a node. Run this folder by itself."""
