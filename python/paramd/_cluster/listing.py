"""Lets paramctl and readers find a cluster without its address. See client/registry.h."""

from __future__ import annotations

import logging
import os
import weakref

from paramd._native import Error, Registration

_logger = logging.getLogger("paramd")


class Listing:
    """Shows at most one cluster, until it is withdrawn or this process ends."""

    def __init__(self) -> None:
        self._registration: Registration | None = None
        _listings.add(self)

    def show(self, address: str, credentials: str, run: str = "") -> None:
        """Only warns if it fails, since the cluster works all the same."""
        try:
            self._registration = Registration(address, credentials, run)
        except Error as error:
            self.withdraw()
            _logger.warning("paramctl will need --address %s: %s", address, error)

    def withdraw(self) -> None:
        self._registration = None


_listings: weakref.WeakSet[Listing] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A forked child that outlived its parent would keep a dead cluster listed."""
    for listing in _listings:
        listing.withdraw()


os.register_at_fork(after_in_child=_let_go_in_child)
