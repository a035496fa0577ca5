"""Files of other programs are taken in once they are whole, and may go on growing afterwards."""

import os
import signal

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, Interrupted
from hpctrain.data.sources import arrivals
from hpctrain.data.sources.arrivals import Arrivals
from tests.growing.simulating import (
    QUIET,
    add_shard,
    after_epochs,
    is_a_trial,
    plain_weights,
    recorded,
    rows,
)
from tests.support import write_h5
from tests.training import assert_close, flat, small_net, summary
from tests.weather import save, weather


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(arrivals, "monotonic", lambda: now[0])
    return now


def offered(watch):
    return [one.path.rpartition("/")[2] for one in watch.look()]


def test_a_file_is_offered_once_it_has_stopped_changing_and_its_writer_has_closed_it(
    tmp_path, clock
):
    watch = Arrivals([str(tmp_path / "out")])
    assert offered(watch) == []
    add_shard(tmp_path / "out", 0, 3)
    (tmp_path / "out/notes.txt").write_text("no data")
    with h5py.File(tmp_path / "out/a.h5", "w") as file:
        assert offered(watch) == ["shard-00000-00000.h5"]
        watch.set_aside(f"{tmp_path}/out/shard-00000-00000.h5", None, is_final=True)
        clock[0] += 60
        assert offered(watch) == []
        file["x"] = np.zeros(3)
    assert offered(watch) == []
    clock[0] += 6
    (arrival,) = watch.look()
    watch.set_aside(arrival.path, arrival.state)
    assert offered(watch) == []
    write_h5(tmp_path / "out/a.h5", x=np.zeros(4))
    assert offered(watch) == []
    clock[0] += 6
    assert offered(watch) == ["a.h5"]


def test_a_pattern_is_followed_into_new_folders(tmp_path):
    watch = Arrivals([f"{tmp_path}/run*/**/*.nc", f"{tmp_path}/case*"])
    for name in ("run1/a/b.nc", "run1/c.h5", "case2/d.h5"):
        os.utime(write_h5(tmp_path / name, x=np.zeros(3)), (0, 0))
    assert offered(watch) == ["d.h5", "b.nc"]
    os.utime(write_h5(tmp_path / "case2/e.h5", x=np.zeros(3)), (0, 0))
    assert offered(watch) == ["d.h5", "e.h5", "b.nc"]


def append(path, first, count):
    """As a simulation does that opens its one file for each output, and is long silent between."""
    with h5py.File(path, "a") as file:
        for name, values in rows(first, count).items():
            if name not in file:
                file.create_dataset(name, (0, values.shape[1]), "f8", maxshape=(None, None))
            file[name].resize(len(file[name]) + count, axis=0)
            file[name][-count:] = values
    os.utime(path, (first, first))


@pytest.mark.parametrize("budget", ["256MiB", 2000])
def test_files_that_grow_after_they_were_taken_in_lose_no_row_and_no_resume(tmp_path, budget):
    def fit(folder, stops):
        data = folder / "data"
        data.mkdir(parents=True, exist_ok=True)
        if not (data / "a.h5").exists():
            append(data / "a.h5", 0, 40)
        # Each comes in the middle of a pass.
        events = {1: ("b", 40, 20), 4: ("a", 60, 20), 7: ("b", 80, 10), 12: ("a", 90, 10)}

        def simulate(metrics):
            if event := events.get(metrics["epoch"]):
                append(data / f"{event[0]}.h5", *event[1:])
            if metrics["epoch"] in stops:
                os.kill(os.getpid(), signal.SIGUSR1)

        model, settings = small_net(), {"memory_budget": budget, "batch_size": 16, "lr": 0.01}
        settings |= {"valid_fraction": 0.2, "epoch_steps": 1, "epochs": 22, "out": folder / "run"}
        trainer = DistributedTrainer(
            model, follow=True, epoch_callbacks=simulate, **QUIET | settings
        )
        return trainer.fit(data), flat(model)

    history, whole = fit(tmp_path / "whole", ())
    assert (history["train_rows"][-1], history["valid_rows"][-1]) == (80, 20)
    if budget == "256MiB":
        assert_close(whole, plain_weights(tmp_path / "whole/run", small_net(), 22, 16, 0.01))
    for _ in range(2):
        with pytest.raises(Interrupted):
            fit(tmp_path / "parts", (7, 12))
    assert_close(fit(tmp_path / "parts", ())[1], whole)


def test_a_half_written_file_never_fails_the_run_and_comes_in_once_whole(tmp_path):
    add_shard(tmp_path / "data", 0, 40)
    whole = write_h5(tmp_path / "whole.h5", **rows(40, 30)).read_bytes()

    def copy(size):
        (tmp_path / "data/copy.h5").write_bytes(whole[:size])
        os.utime(tmp_path / "data/copy.h5", (size, size))

    copy(5)
    events = after_epochs({1: lambda: copy(len(whole) - 9), 3: lambda: copy(len(whole))})
    trainer = DistributedTrainer(follow=True, epochs=5, epoch_callbacks=events, **QUIET)
    assert trainer.fit(tmp_path / "data")["rows"] == [40, 40, 40, 70, 70]


SERIES = {"inputs": "t", "targets": "t", "window": [2, 1], "series": True, "follow": True}


def follow_series(folder, data, first, later, ending=".nc", **settings):
    """Return the history, and the first and last time step of each window that was used."""
    steps = np.arange(data.sizes["time"], dtype=float)
    data["t"] = data.t * 0 + steps[:, None, None]
    data.t.attrs["units"] = "K"
    seen = {True: set(), False: set()}

    def add(part, name=None):
        piece = part if not isinstance(part, slice) else data.isel(time=part)
        path = save(piece, folder / "data" / f"{name or 999 - part.start}{ending}")
        for one in (path, *path.rglob("*")):
            os.utime(one, (0, 0))

    def objective(model, batch):
        firsts = batch["t"][:, 0, 0, 0].round().long().tolist()
        if not is_a_trial():
            seen[model.training].update((first, first + 2) for first in firsts)
        return model(batch["t"]).square().flatten(1).mean(1)

    if settings.get("grid_axes"):
        settings["model"] = torch.nn.Conv2d(2, 1, 1)
    add(first)
    events = {
        n: lambda part=part: add(*part(data)) if callable(part) else add(part)
        for n, part in enumerate(later, 1)
    }
    settings = QUIET | SERIES | {"epochs": len(later) + 1, "out": folder / "run"} | settings
    trainer = DistributedTrainer(
        objective=objective, epoch_callbacks=after_epochs(events), **settings
    )
    return trainer.fit(folder / "data"), seen


def frames(windows):
    return {frame for first, last in windows for frame in range(first, last + 1)}


@pytest.mark.parametrize("ending", [".nc", ".zarr"])
def test_new_files_extend_a_series_in_time_even_out_of_order(tmp_path, ending):
    later = [slice(10, 11), slice(16, 20), slice(11, 16)]
    history, seen = follow_series(tmp_path, weather(20), slice(0, 10), later, ending)
    assert history["rows"] == [8, 9, 11, 18]
    assert seen[True] == {(first, first + 2) for first in range(18)}


def test_validation_grows_with_a_series_of_short_files_and_shares_no_step(tmp_path):
    later = [slice(start, start + 8) for start in range(20, 140, 8)]
    history, seen = follow_series(
        tmp_path, weather(140, 2, 2), slice(0, 20), later, valid_fraction=0.25
    )
    assert history["valid_rows"][0] == 3 and history["valid_rows"][-1] >= 27
    assert not frames(seen[True]) & frames(seen[False])
    assert frames(seen[True]) | frames(seen[False]) == set(range(140))


def test_validation_grows_within_its_period(tmp_path):
    period = ["2020-01-03", "2020-01-05"]  # steps 8 to 19
    later = [slice(12, 16), slice(16, 26)]
    history, seen = follow_series(tmp_path, weather(26), slice(0, 12), later, valid_period=period)
    assert history["valid_rows"] == [2, 6, 10]
    assert frames(seen[True]) == {*range(8), *range(20, 26)}


MISFITS = {
    "overlap": lambda data: data.isel(time=slice(8, 12)),
    "time step": lambda data: data.isel(time=slice(10, 20, 2)),
    "degC": lambda data: data.isel(time=slice(10, 14)).assign(
        t=lambda part: part.t.assign_attrs(units="degC")
    ),
    "lon": lambda data: data.isel(time=slice(10, 14)).assign_coords(lon=data.lon + 40),
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_file_that_does_not_continue_the_series_is_left_out(tmp_path, reason):
    later = [lambda data: (MISFITS[reason](data), "misfit"), slice(10, 14)]
    history, _ = follow_series(tmp_path, weather(20), slice(0, 10), later, grid_axes=[0, 1])
    assert history["rows"] == [8, 8, 12]
    assert reason in recorded(tmp_path / "run")[1]["left_out"][f"{tmp_path}/data/misfit.nc"]
    assert summary(tmp_path / "run")["status"] == "finished"
