import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast.conformal.adaptive import weighted


@pytest.mark.filterwarnings("ignore:.*infinite")
@settings(max_examples=20)
@given(
    st.integers(0, 2**32),
    st.sampled_from(
        [{}, {"tails": "split"}, {"guarantee": "average"}, {"guarantee": "average", "over": 2}]
    ),
    st.sampled_from([10, 50, 200]),
    st.sampled_from([0.05, 0.3, 0.9]),
    st.sampled_from([0, 0.5, 0.97]),
)
def test_radii_do_not_depend_on_the_working_set(seed, options, room, alpha, tied):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(24, 3, 20)) * (rng.random((24, 3, 20)) >= tied)
    truth[rng.random(truth.shape) < 0.1], truth[:, 1], truth[0, 0, :4] = np.nan, np.nan, np.inf
    ratio = rng.lognormal(size=24) * (rng.random(24) < 0.9)
    if "guarantee" in options:
        options = options | {"weights": rng.random(20), "gaps": "observed"}

    def radii():
        band = cpfast.calibrate_shifted(np.zeros_like(truth), truth, alpha, ratio=ratio, **options)
        return [(band.at(r).radius_below, band.at(r).radius_above) for r in (0, 0.3, 2, 30)]

    expected = radii()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weighted, "_CPU_ENTRIES", room)
        np.testing.assert_array_equal(radii(), expected)
