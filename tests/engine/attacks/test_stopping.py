import math

from jostle.engine.attacks.auto.stopping import Effort, budget_used


def used(survivors=100, spent=60_000, before_break=0, since_arrival=math.inf, masked=False, late_breaks=0):
    return budget_used(Effort(survivors, spent, before_break, since_arrival, masked, late_breaks))


def test_a_few_survivors_share_their_passes_and_many_get_some_each():
    assert used(1, 6_000) == used(10, 60_000) == used(200, 60_000) == used(2_000, 600_000) == 1
    assert used(spent=30_000) == 0.5


def test_a_late_break_lengthens_the_search_up_to_a_limit():
    assert used(spent=70_000, before_break=10_000) == 1
    assert used(spent=300_000, before_break=100_000) == 1
    for survivors, limit in ((10, 1_000_000), (100, 4_000_000), (1_000, 30_000_000)):
        assert used(survivors, spent=limit, before_break=limit - 1_000) == 1


def test_masked_gradients_and_an_example_that_has_just_moved_down_need_more():
    assert used(spent=200_000, masked=True) == 1
    assert used(spent=10**7, since_arrival=3_000) == 0.5


def test_each_of_the_first_breaks_after_the_opening_asks_for_more():
    assert used(spent=180_000, late_breaks=3) == used(spent=600_000, late_breaks=50) == 1
