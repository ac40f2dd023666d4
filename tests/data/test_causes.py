"""An error names its true cause, and `inspect` says what a file holds."""

import errno
import json

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from click.testing import CliRunner

import cpfast
from cpfast import open_trajectories
from cpfast.cli import main
from processes import run_python

FIELD = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
AXES = "sample,time,x,y"


def inspect(*arguments):
    return CliRunner().invoke(
        main, ["inspect", *map(str, arguments)], color=True, catch_exceptions=False
    )


def matlab73(path, arrays, **attributes):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = array.T
            file[name].attrs.update(
                {"MATLAB_class": np.bytes_("double")} | attributes.get(name, {})
            )
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def test_plugin_filters_and_memory_running_out_in_a_new_process(tmp_path):
    import hdf5plugin

    filters = {
        name: getattr(hdf5plugin, name)() for name in ("Zstd", "Blosc2", "LZ4", "Bitshuffle")
    }
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, options in filters.items():
            file.create_dataset(name, data=np.ones((2, 3, 40, 50), "f4"), **options)
        big = np.zeros((1, 1, 4096, 4096), "f4")
        file.create_dataset(
            "big", data=big, chunks=big.shape, compression="gzip", compression_opts=1
        )
    code = f"""if True:
        import resource, cpfast
        data = cpfast.open_trajectories("a.h5", variables={[*filters]}, axes="{AXES}")
        print(data[:].numpy().sum())
        data = cpfast.open_trajectories("a.h5", variables="big", axes="{AXES}")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, resource.RLIM_INFINITY))
        try:
            data[0, 0, 0, 0]
        except MemoryError as error:
            print(error)
    """
    lines = run_python(code, cwd=tmp_path).stdout.splitlines()
    assert float(lines[0]) == 4 * 2 * 3 * 40 * 50
    assert lines[1].startswith(f"Memory ran out while reading {tmp_path / 'a.h5'}")


def test_an_unknown_filter_is_named_and_a_bad_chunk_is_damage(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, compression in (("odd", 401), ("bad", "gzip")):
            options = {"compression": compression, "allow_unknown_filter": True}
            array = file.create_dataset(name, FIELD.shape, "f4", chunks=FIELD.shape, **options)
            array.id.write_direct_chunk((0, 0, 0, 0), b"not what the filter wrote")
    with pytest.raises(ValueError, match="'odd' is compressed with HDF5 filter 401"):
        open_trajectories(path, variables="odd", axes=AXES)[0]
    with pytest.raises(ValueError, match="damaged"):
        open_trajectories(path, variables="bad", axes=AXES)[0]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (OSError(errno.ENOMEM, "Cannot allocate memory"), MemoryError, "Memory ran out .*a.npy"),
        (RuntimeError("NetCDF: Memory allocation (malloc) failure"), MemoryError, "Memory ran out"),
        (OSError(errno.EMFILE, "Too many open files"), OSError, "Too many open files"),
        (OSError(errno.EIO, "Input/output error"), OSError, "Input/output error"),
        (NotImplementedError("no such feature"), ValueError, "cannot be read: no such feature"),
    ],
)
def test_a_sound_file_is_not_called_damaged(tmp_path, monkeypatch, fault, kind, words):
    def fail(*arguments):
        raise fault

    np.save(path := tmp_path / "a.npy", FIELD)
    monkeypatch.setattr(np, "memmap", fail)
    with pytest.raises(kind, match=words) as error:
        open_trajectories(path, axes=AXES)[0]
    assert "damaged" not in str(error.value)


def test_another_pickle_protocol_is_not_damage(tmp_path):
    torch.save(torch.ones(3), tmp_path / "a.pt", pickle_protocol=4)
    with (
        pytest.raises(ValueError, match="default pickle_protocol"),
        pytest.warns(UserWarning, match="protocol"),
    ):
        open_trajectories(tmp_path / "a.pt", axes="sample")


def complex_files(folder):
    arrays = {"u": FIELD * 1j, "x": np.ones(4)}
    np.save(folder / "a.npy", arrays["u"])
    np.savez(folder / "a.npz", **arrays)
    scipy.io.savemat(folder / "a.mat", arrays)
    scipy.io.savemat(folder / "zipped.mat", arrays, do_compression=True)
    parts = arrays["u"].view([("real", "f4"), ("imag", "f4")])
    matlab73(folder / "new.mat", arrays | {"u": parts})
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, folder / "a.pt")
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(arrays)
    return sorted(folder.iterdir())


def test_a_complex_array_is_called_complex(tmp_path):
    for path in complex_files(tmp_path):
        name = "array" if path.suffix == ".npy" else "u"
        for options in ({}, {"axes": AXES}, {"axes": "x"}, {"variables": name, "axes": AXES}):
            with pytest.raises(ValueError, match=f"'{name}' is complex"):
                open_trajectories(path, **options)
        output = inspect(path).output
        assert f"'{name}' is complex" in output
        assert "Reads as" not in output


def test_empty_matlab_arrays_are_refused_and_objects_are_not_data(tmp_path):
    scipy.io.savemat(tmp_path / "old.mat", {"u": np.zeros((0, 3))})
    arrays = {"u": np.uint64([0, 3]), "day": np.ones((6, 1), np.uint32)}
    dated = {"MATLAB_class": np.bytes_("datetime")}
    matlab73(tmp_path / "new.mat", arrays, u={"MATLAB_empty": np.uint8(1)}, day=dated)
    for name in ("old.mat", "new.mat"):
        for axes in (None, "sample", "sample,x"):
            with pytest.raises(ValueError, match=r"'u' is empty: its shape is \[0, 3\]"):
                open_trajectories(tmp_path / name, axes=axes)


def test_inspect_suggests_the_field_and_not_a_vector(tmp_path):
    arrays = {"tt": np.ones((1, 50)), "uu": np.ones((6, 5)), "x": np.ones((6, 1))}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    assert "--variable uu" in inspect(tmp_path / "a.mat").output


@pytest.mark.parametrize("name", ["u\x1b[2J", "u\x1b]0;title\x07", "u\x9b2J", "u\u202e"])
def test_no_escape_sequence_reaches_the_terminal(tmp_path, name):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file[name], file["small"] = FIELD, FIELD[:1, :, :2]
    with h5py.File(labelled := tmp_path / "b.h5", "w") as file:
        file[name] = FIELD
        for axis, label in zip(file[name].dims, ("sample", "time", "x", name), strict=True):
            axis.label = label
    texts = [inspect(path).output, inspect(labelled).output, repr(open_trajectories(labelled))]
    for options in ({}, {"variables": [name, "small"], "axes": AXES}):
        with pytest.raises(ValueError, match=r"a\.h5") as error:
            open_trajectories(path, **options)
        texts.append(str(error.value))
    for text in texts:
        assert repr(name)[1:-1] in text
        assert text.replace("\n", "").isprintable()
    assert json.loads(inspect(labelled, "--json").output)["trajectories"]["channels"] == [name]


class Squared(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth) ** 2


def test_inspect_needs_no_score(tmp_path):
    pred, truth = torch.zeros(20, 3), torch.arange(60.0).view(20, 3)
    cpfast.calibrate(pred, truth, 0.1, score=Squared()).save(tmp_path / "band.h5")
    calibrator = cpfast.Calibrator([0.1, 0.2], max_samples=30, score=Squared())
    calibrator.update(pred, truth)
    calibrator.save(tmp_path / "state.h5")
    band, state = (inspect(tmp_path / name) for name in ("band.h5", "state.h5"))
    assert (band.exit_code, state.exit_code) == (0, 0)
    assert (
        "Band(cell at alpha 0.1; field (3,), up to 20 calibration samples, Squared" in band.output
    )
    assert "Calibrator(cell at alpha 0.1, 0.2; 20 of at most 30 samples" in state.output
    with h5py.File(tmp_path / "band.h5", "r+") as file:
        file.attrs["alpha"] = "1/2"
    assert "damaged" in inspect(tmp_path / "band.h5").output
