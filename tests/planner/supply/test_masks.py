"""Long masks take another path through the helpers than short ones, with the same results."""

import random

import pytest

from earmark.planner.supply.masks import has_bits, mask_of, positions_in


@pytest.mark.parametrize(("length", "count"), [(1, 0), (100, 30), (4097, 4097), (20_000, 5), (20_000, 9000)])
def test_positions_and_masks_convert_both_ways(length, count):
    positions = sorted(random.Random(0).sample(range(length), count))
    mask = mask_of(positions)
    assert mask == sum(1 << position for position in positions)
    assert list(positions_in(mask)) == positions
    assert has_bits(mask, [*positions, length + 64]) == [True] * count + [False]
