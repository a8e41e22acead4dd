"""Groups of some of a parent group's ranks. On a ring, the parent's other ranks relay for them."""

from allrail.subgroup.service import MemberExchange, SubgroupService

__all__ = ["MemberExchange", "SubgroupService"]
