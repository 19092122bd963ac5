"""What lets any process serve any request: sealed ids, a store, and forwarding to an owner."""

from gateway.cluster.node import Elsewhere, Node, Seat
from gateway.cluster.sealing import Sealer
from gateway.cluster.store import Store

__all__ = ["Elsewhere", "Node", "Sealer", "Seat", "Store"]
