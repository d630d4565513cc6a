"""Starts daemons on this machine, and talks to any cluster through paramctl."""

from paramd._cluster.listing import Listing
from paramd._cluster.local import LocalCluster
from paramd._cluster.node import NodeDaemons
from paramd._cluster.programs import (
    ask,
    flag_names,
    flag_value,
    make_credentials,
    wants_credentials,
)

__all__ = [
    "Listing",
    "LocalCluster",
    "NodeDaemons",
    "ask",
    "flag_names",
    "flag_value",
    "make_credentials",
    "wants_credentials",
]
