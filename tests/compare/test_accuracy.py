import math

import pytest

from gates.compare.accuracy import Paired

Z_SQUARED = 3.841459


def test_the_interval_is_the_published_one():
    """Tango's, for the study of Cavo et al., as the R package contingencytables gives it."""
    assert Paired(161, 6, 16).interval() == pytest.approx((-0.1240, -0.0054), abs=5e-5)
    assert Paired(161, 16, 6).interval() == pytest.approx((0.0054, 0.1240), abs=5e-5)


def test_sides_that_always_agree_need_as_many_prompts_as_wilsons_bound_for_no_events():
    end = Z_SQUARED / (40 + Z_SQUARED)
    assert Paired(40, 0, 0).interval() == pytest.approx((-end, end))
    assert Paired(40, 0, 0).prompts_needed(0.02) == math.ceil(Z_SQUARED * 0.98 / 0.02) == 189
    assert [Paired(count, 0, 0).is_within(0.02) for count in (188, 189)] == [False, True]


@pytest.mark.parametrize("paired", [Paired(100, 8, 2), Paired(100, 5, 5)])
def test_the_prompts_needed_settle_it_at_the_same_rates_and_fewer_do_not(paired):
    def settled(times):
        grown = Paired(*(times * each for each in paired))
        return grown.is_within(0.02) or grown.is_beyond(0.02)

    times = math.ceil(paired.prompts_needed(0.02) / 100)
    assert (settled(times - 1), settled(times)) == (False, True)


def test_no_count_settles_a_drop_that_is_right_at_the_limit():
    assert Paired(100, 2, 0).prompts_needed(0.02) is None
    assert Paired(100, 0, 0).prompts_needed(0) is None


def test_the_extremes_stay_within_one():
    assert Paired(5, 5, 0).interval()[1] == pytest.approx(1)
    assert Paired(5, 0, 5).interval()[0] == pytest.approx(-1)


@pytest.mark.parametrize("count", [30, 189, 280, 500])
@pytest.mark.parametrize("gains", [0, 0.005, 0.05])
def test_a_drop_right_at_the_limit_is_settled_wrongly_in_at_most_one_draw_of_twenty(count, gains):
    """By the exact sum over all outcomes that carry any weight."""
    losses, within, beyond = gains + 0.02, 0, 0
    for lost in range(min(count, 75) + 1):
        for gained in range(min(count - lost, 60) + 1):
            ways = math.comb(count, lost) * math.comb(count - lost, gained)
            chance = ways * losses**lost * gains**gained * (1 - losses - gains) ** (count - lost - gained)
            within += chance * Paired(count, lost, gained).is_within(0.02)
            beyond += chance * Paired(count, lost, gained).is_beyond(0.02)
    assert within <= 0.05
    assert 0 < beyond <= 0.05
