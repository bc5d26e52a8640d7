import pytest
from scipy.stats import ttest_ind

from benchmarks.ablation import least_significant_difference


def test_groups_that_far_apart_have_a_p_value_of_five_percent():
    first, second = [-1.0, 0.0, 1.0], [-3.0, 1.0, 2.0]
    gap = least_significant_difference([first, second])
    assert ttest_ind(first, [value + gap for value in second]).pvalue == pytest.approx(0.05)
