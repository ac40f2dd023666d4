import numpy as np
import pytest
import xarray as xr

import cpfast


def test_a_group_of_variables_in_different_units_needs_a_scale_or_a_radius_for_each(tmp_path):
    values = np.arange(1.0, 20)[:, None, None] * np.ones((1, 2, 3))
    for name, factor in (("pred", 0), ("truth", 1)):
        fields = {
            key: (("sample", "lead", "x"), factor * size * values, {"units": units})
            for key, size, units in (("t", 1, "K"), ("p", 100, "Pa"))
        }
        xr.Dataset(fields).to_netcdf(tmp_path / f"{name}.nc")
    pred, truth = (
        cpfast.open_trajectories(tmp_path / f"{name}.nc", variables=["t", "p"])
        for name in ("pred", "truth")
    )
    with pytest.raises(ValueError, match="variables are in 'K', 'Pa'"):
        cpfast.calibrate(pred, truth, guarantee="joint")
    apart = cpfast.calibrate(pred, truth, guarantee="joint", over=(1, 3))
    assert np.ravel(apart.radius).tolist() == [19, 1900]
    scale = np.array([[1.0], [100]])
    assert cpfast.calibrate(pred, truth, guarantee="joint", scale=scale).radius.item() == 19
