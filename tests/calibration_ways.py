"""Every way from the same samples to a band."""

import numpy as np

import cpfast

BY_SAMPLE = ("scale", "strata", "clusters")


def rows_of(array, rows):
    if isinstance(array, cpfast.Members):
        return cpfast.Members(array.array[rows], array.axis)
    return [array[row] for row in rows] if isinstance(array, list) else array[rows]


def streamed(pred, truth, alpha, path=None, **options):
    """Shuffled batches go to two calibrators, of which one is stored before they are merged."""
    own = {name: options.pop(name) for name in BY_SAMPLE if name in options}
    halves = [cpfast.Calibrator(alpha, max_samples=len(truth) + 3, **options) for _ in range(2)]
    order = np.random.default_rng(0).permutation(len(truth))
    for i, rows in enumerate(np.array_split(order, 5)):
        more = {name: rows_of(values, rows) for name, values in own.items()}
        halves[i % 2].update(rows_of(pred, rows), rows_of(truth, rows), **more)
    if path is not None:
        halves[1].save(path / "half.h5", overwrite=True)
        halves[1] = cpfast.Calibrator.load(path / "half.h5", score=options.get("score"))
    return halves[0].merge(halves[1]).band()


def in_least_memory(pred, truth, alpha, kilobytes=2, **options):
    """The budget leaves room for few samples at a time, and for tiles where there can be any.

    It is at least `kilobytes`, which spares a large field a batch for each value.
    """
    for budget in 1000 * kilobytes * 2 ** np.arange(0, 19, 0.5):
        try:
            return cpfast.calibrate(pred, truth, alpha, max_memory=int(budget), **options)
        except ValueError as error:
            if "more than max_memory" not in str(error):
                raise
    raise AssertionError


def every_way(pred, truth, alpha, path, kilobytes=2, **options):
    band = cpfast.calibrate(pred, truth, alpha, **options)
    band.save(path / "band.h5", overwrite=True)
    yield band
    yield cpfast.Band.load(path / "band.h5", score=options.get("score"))
    yield streamed(pred, truth, alpha, path, **options)
    if not isinstance(truth, list):
        yield in_least_memory(pred, truth, alpha, kilobytes, **options)
