"""No row changes between training and validation, with `follow` or from one run to the next."""

import os
import shutil
import signal

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctrain import DistributedTrainer, InputError, Interrupted
from hpctrain.data.reader.selection import Selection
from tests.growing.simulating import QUIET, SCALE, add_shard, after_epochs, is_a_trial, rows, sides
from tests.support import write_h5
from tests.training import assert_close, flat, small_net

SPLITS = {
    "rows": {"valid_fraction": 0.2},
    "files": {"valid_fraction": 0.2, "split_by": "file"},
    "labels": {"valid_fraction": 0.2, "split_by": "case"},
    "folds": {"folds": 5, "fold": 3},
}


def add(folder, numbers):
    """Shards of 10 rows, whose names do not sort by age. Each case has rows in two shards."""
    for number in numbers:
        cases = np.arange(10 * number + 5, 10 * number + 15) // 10
        add_shard(folder, 10 * number, 10, rank=number % 3, case=cases)


def require_grown_apart(trained, validated, split, total=300):
    assert not trained & validated and trained | validated == set(range(total))
    assert 0.15 * total <= len(validated) <= 0.25 * total
    group = {"files": lambda n: n // 10, "labels": lambda n: (n + 5) // 10}.get(split, int)
    assert not set(map(group, trained)) & set(map(group, validated))


@pytest.mark.parametrize("split", SPLITS)
def test_with_follow(tmp_path, split):
    add(tmp_path, range(5))
    events = {n: lambda n=n: add(tmp_path, [n + 4]) for n in range(1, 26)}
    settings = SPLITS[split] | {"epochs": 26, "epoch_callbacks": after_epochs(events)}
    require_grown_apart(*sides(tmp_path, follow=True, **settings), split)


@pytest.mark.parametrize("split", SPLITS)
def test_through_runs_that_each_start_from_the_last(tmp_path, split):
    """The second run lacks some of the first files, and the third has a copy of the folder."""
    data, trained, validated, source = tmp_path / "data", set(), set(), None
    for number, new in enumerate([range(10), range(10, 12), range(12, 30)]):
        add(data, new)
        given = [f"{data}/shard-0000[01]*"] if number == 1 else data
        if number == 2:
            given = shutil.copytree(data, tmp_path / "copy")
        out = tmp_path / f"run{number}"
        seen = sides(given, out=out, init_from=source, **SPLITS[split])
        trained, validated = trained | seen[0], validated | seen[1]
        source = out / "model.pt" if number else out
    require_grown_apart(trained, validated, split)


def test_a_second_fit_of_one_trainer_keeps_the_sides(tmp_path):
    model, seen = small_net(), {True: set(), False: set()}
    note = lambda part, x: seen[part.training].update((x[0][:, 0] * SCALE).tolist())  # noqa: E731
    model.register_forward_pre_hook(note)
    trainer = DistributedTrainer(model, valid_fraction=0.2, epochs=1, **QUIET)
    for new in (range(20), range(20, 30)):
        add(tmp_path, new)
        trainer.fit(tmp_path)
    require_grown_apart(seen[True], seen[False], "rows")


def test_a_file_that_has_become_longer_keeps_the_sides_of_its_first_rows(tmp_path):
    first = sides(
        write_h5(tmp_path / "a.h5", **rows(100, 100)), valid_fraction=0.2, out=tmp_path / "1"
    )
    path = write_h5(tmp_path / "a.h5", **rows(100, 150))
    second = sides(path, valid_fraction=0.2, init_from=tmp_path / "1")
    assert len(second[1]) == 30 and not second[1] & first[0]


def test_an_edited_file_and_one_that_comes_late_keep_their_sides(tmp_path, caplog):
    add(data := tmp_path / "data", range(10))
    first = sides(data, valid_fraction=0.2, out=tmp_path / "1")
    with h5py.File(data / "shard-00000-00000.h5", "r+") as file:
        file["notes"] = np.arange(5000)
    late = [path.rename(tmp_path / path.name) for path in data.glob("shard-00001*")]
    events = after_epochs({1: lambda: [path.rename(data / path.name) for path in late]})
    settings = {"init_from": tmp_path / "1", "epoch_callbacks": events, "epochs": 2}
    assert sides(data, valid_fraction=0.2, follow=True, **settings) == first
    add_shard(tmp_path / "other", 500, 10)
    sides(tmp_path / "other", valid=data, init_from=tmp_path / "1")
    assert "trained on 80 of the validation rows" in caplog.text


def test_other_files_of_the_same_names_are_split_anew(tmp_path):
    add_shard(tmp_path / "a", 0, 50)
    add_shard(tmp_path / "b", 50, 50)
    sides(tmp_path / "a", out=tmp_path / "1")
    assert len(sides(tmp_path / "b", valid_fraction=0.2, init_from=tmp_path / "1")[1]) == 10


def test_groups_stay_whole_in_a_folder_that_was_written_anew(tmp_path):
    settings = {"valid_fraction": 0.2, "split_by": "case"}
    add_shard(tmp_path / "data", 0, 50, case=np.arange(50) // 5)
    sides(tmp_path / "data", out=tmp_path / "1", **settings)
    shutil.rmtree(tmp_path / "data")
    add_shard(tmp_path / "data", 0, 50, case=np.arange(50) // 2)
    trained, validated = sides(tmp_path / "data", init_from=tmp_path / "1", **settings)
    assert validated and not {n // 2 for n in trained} & {n // 2 for n in validated}


def test_a_split_that_would_validate_on_learned_rows_is_refused(tmp_path):
    add(data := tmp_path / "data", range(5))
    sides(data, out=tmp_path / "all")
    with pytest.raises(InputError, match="trained on all of these rows"):
        sides(data, valid_fraction=0.2, init_from=tmp_path / "all")
    sides(data, out=tmp_path / "fold", folds=5)
    with pytest.raises(InputError, match="Set fold as in that run"):
        sides(data, folds=5, fold=1, init_from=tmp_path / "fold")
    copy = shutil.copy(tmp_path / "all/model.pt", tmp_path)
    assert len(sides(data, valid_fraction=0.2, init_from=copy)[1]) == 10


def test_a_run_with_inherited_sides_resumes_without_its_source(tmp_path):
    add(data := tmp_path / "data", range(10))
    sides(data, out=tmp_path / "source", valid_fraction=0.2)
    add(data, range(10, 13))

    def fit(out, **events):
        model, settings = small_net(), {"init_from": tmp_path / "source", "valid_fraction": 0.2}
        callback = after_epochs({1: events.get("stop", bool)})
        settings |= QUIET | {"epochs": 3, "epoch_callbacks": callback, "out": tmp_path / out}
        return DistributedTrainer(model, **settings).fit(data)["valid_loss"], flat(model)

    expected = fit("whole")
    with pytest.raises(Interrupted):
        fit("parts", stop=lambda: os.kill(os.getpid(), signal.SIGUSR1))
    shutil.rmtree(tmp_path / "source")
    for found, right in zip(fit("parts"), expected, strict=True):
        assert_close(found, right)


def test_whole_trajectories_are_held_out_one_file_at_a_time(tmp_path):
    def add_trajectory(number):
        steps = 100.0 * number + np.arange(6)[:, None]
        os.utime(write_h5(tmp_path / f"{number}.h5", u=steps), (0, 0))

    def objective(model, batch):
        if not is_a_trial():
            seen[model.training].update((batch["u"][:, 0, 0] // 100).tolist())
        return model(batch["u"]).square().flatten(1).mean(1)

    seen = {True: set(), False: set()}
    for number in range(2):
        add_trajectory(number)
    events = after_epochs({n: lambda n=n: add_trajectory(n + 1) for n in range(1, 11)})
    settings = {"inputs": "u", "targets": "u", "window": [2, 1], "valid_fraction": 0.25}
    settings |= QUIET | {"follow": True, "epochs": 11, "epoch_callbacks": events}
    DistributedTrainer(objective=objective, **settings).fit(tmp_path)
    assert not seen[True] & seen[False] and len(seen[True] | seen[False]) == 12
    assert len(seen[False]) in (3, 4)


def selection_of(numbers):
    starts = np.array(sorted(numbers), np.int64)
    return Selection.covering(starts, starts + 1)


@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)), st.integers(0, 10))
def test_selections_combine_as_sets_do(first, second, start):
    ours, theirs = selection_of(first), selection_of(second)
    assert set((ours | theirs).rows()) == first | second
    assert set(ours.without(theirs).rows()) == first - second
    found = {start + n for low, high in ours.runs_between(start, 15) for n in range(low, high)}
    assert found == {number for number in first if start <= number < 15}
