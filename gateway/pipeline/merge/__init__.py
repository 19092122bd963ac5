"""Many backends as one server."""

from gateway.pipeline.merge.listening import Listeners
from gateway.pipeline.merge.member import Member
from gateway.pipeline.merge.naming import Namespace
from gateway.pipeline.merge.resources import Links
from gateway.pipeline.merge.router import Merge

__all__ = ["Links", "Listeners", "Member", "Merge", "Namespace"]
