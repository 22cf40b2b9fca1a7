"""Riders: narrow sums that a pass on tensor cores takes beside its own, from the same products.

Each keeps its own tests, repairs and result, so it is as accurate as in a pass of its own.
"""

from dataclasses import replace
from functools import lru_cache

from ..graph import substitute
from .plan import NARROW, Plan, product_value


@lru_cache(maxsize=1024)
def carrying(carrier: Plan, riders: tuple[Plan, ...]) -> Plan | None:
    """The carrier's plan with these riders. None unless each is narrow, and has no product that the carrier lacks."""
    if not all(_can_ride(own, carrier) for own in riders):
        return None
    return replace(carrier, riders=tuple(_on_products_of(carrier, own) for own in riders))


def _can_ride(rider: Plan, carrier: Plan) -> bool:
    return rider.reduction.width <= NARROW and bool(rider.products) and {*rider.products} <= {*carrier.products}


def _on_products_of(carrier: Plan, rider: Plan) -> Plan:
    numbers = map(carrier.products.index, rider.products)
    moved = {product_value(own): product_value(number) for own, number in enumerate(numbers)}
    return replace(rider, products=carrier.products, estimates=substitute(rider.estimates, moved))
