"""A run that follows its folder has the recorded files in each pass, and resumes exactly."""

import os
import re
import shutil
import signal
import threading
import time

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, InputError, Interrupted, load_model
from hpctrain.builders.files import admission
from hpctrain.cli.main import main
from hpctrain.data import ShardWriter
from hpctrain.data.sources import scan
from hpctrain.distributed.startup import join
from tests.growing.simulating import (
    QUIET,
    add_shard,
    after_epochs,
    plain_weights,
    recorded,
    rows,
    rows_of_pass,
)
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, flags, flat, metrics, small_net, summary

SETTINGS = QUIET | {"follow": True, "valid_fraction": 0.2, "batch_size": 16, "lr": 0.01}
ARRIVALS = {1: (40, 30), 2: (70, 1), 4: (71, 29)}  # after an epoch: the first row, and how many


def fit(folder, events=None, **settings):
    model = small_net()
    settings = SETTINGS | {"out": folder / "run", "epochs": 6} | settings
    trainer = DistributedTrainer(model, epoch_callbacks=after_epochs(events or {}), **settings)
    return trainer.fit(folder / "shards"), flat(model)


def growing(folder):
    def adding(epoch, first, count):
        is_there = lambda: (folder / f"shards/shard-{9 - epoch:05}-00000.h5").exists()  # noqa: E731
        return lambda: is_there() or add_shard(folder / "shards", first, count, rank=9 - epoch)

    return {epoch: adding(epoch, *more) for epoch, more in ARRIVALS.items()}


def expected_weights(folder):
    return plain_weights(folder / "run", small_net(), summary(folder / "run")["step"], 16, 0.01)


def stop():
    os.kill(os.getpid(), signal.SIGUSR1)


@pytest.fixture
def folder(tmp_path):
    add_shard(tmp_path / "shards", 0, 40, rank=9)
    return tmp_path


def test_each_pass_has_the_files_that_were_there_when_it_began(folder):
    history, weights = fit(folder, growing(folder), report=True)
    assert history["rows"] == history["train_rows"] == [32, 56, 57, 57, 80, 80]
    assert history["valid_rows"] == [8, 14, 14, 14, 20, 20]
    assert [one["pass"] for one in recorded(folder / "run")] == [1, 2, 3, 5]
    assert_close(weights, expected_weights(folder))
    _, held = rows_of_pass(folder / "run", 6)
    errors = load_model(folder / "run", small_net())(torch.tensor(held[:, :3])) - torch.tensor(
        held[:, 3:]
    )
    assert_close(history["valid_loss"][-1], errors.square().mean().item())
    assert summary(folder / "run")["train_rows"] == 80
    assert "Rows of the data" in (folder / "run/report.html").read_text()


def test_known_files_are_neither_scanned_nor_read_again(folder, monkeypatch):
    opened, source_of = [], scan.source_of
    monkeypatch.setattr(scan, "source_of", lambda path: opened.append(path) or source_of(path))
    first = str(folder / "shards/shard-00009-00000.h5")
    events = growing(folder) | {3: lambda: os.truncate(first, 0)}
    history, _ = fit(folder, events)
    assert len(opened) == len(set(opened)) == 4
    assert history["rows"][-1] == 80


def attempt(folder, events, settings):
    events = growing(folder) | dict.fromkeys(events, stop)
    try:
        return fit(folder, events, **settings)[1]
    except Interrupted:
        return None


@pytest.mark.main_on_ranks
@pytest.mark.parametrize("budget", ["256MiB", 2000])
def test_a_resume_on_other_ranks_repeats_the_passes_after_its_checkpoint(folder, budget):
    settings = {"memory_budget": budget, "epoch_steps": 3, "epochs": 8, "keep_checkpoints": 99}
    settings |= {"checkpoint_every": 1}
    whole, _ = on_ranks(2, attempt, folder, (), settings)
    if budget == "256MiB":
        assert_close(whole, expected_weights(folder))
    record = recorded(folder / "run")
    assert len(record) == 4
    # As if the job had been killed later on, and these checkpoints had never been written.
    for name in ["model.pt", *(f"checkpoints/step-{step:09}.pt" for step in range(8, 25))]:
        (folder / "run" / name).unlink()
    for resumed in on_ranks(3, attempt, folder, (), settings):
        assert_close(resumed, whole)
    assert recorded(folder / "run") == record


def test_a_run_resumes_after_its_folders_have_moved_and_without_follow(folder, tmp_path_factory):
    with pytest.raises(Interrupted):
        fit(folder, growing(folder) | {3: stop})
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "copy")
    shutil.rmtree(folder / "shards")
    add_shard(moved / "shards", 500, 10)
    history, weights = fit(moved, follow=False)
    assert history["rows"] == [32, 56, 57, 57, 57, 57]
    assert_close(weights, expected_weights(moved))
    assert fit(moved, follow=False)[0] == history
    assert fit(moved, epochs=7)[0]["rows"][-1] == 65


@pytest.mark.parametrize("fate", ["changed", "removed"])
def test_a_resume_is_refused_if_a_later_file_is_not_as_it_was(folder, fate):
    with pytest.raises(Interrupted):
        fit(folder, growing(folder) | {3: stop})
    later = folder / "shards/shard-00008-00000.h5"
    if fate == "removed":
        later.unlink()
    else:
        with h5py.File(later, "r+") as file:
            file["y"][17, 1] += 1e-9
    with pytest.raises(InputError, match=later.name):
        fit(folder)


def test_a_torn_last_line_of_the_record_is_taken_in_again(folder):
    with pytest.raises(Interrupted):
        fit(folder, growing(folder) | {2: stop})
    add_shard(folder / "shards", 70, 30)
    with (folder / "run/files.jsonl").open("a") as file:
        file.write('{"pass": 3, "files": [{"path": "/')
    history, weights = fit(folder)
    assert history["rows"][-1] == 80
    assert_close(weights, expected_weights(folder))


def test_without_follow_a_run_goes_on_with_its_own_files(folder, caplog):
    with pytest.raises(Interrupted):
        fit(folder, {1: growing(folder)[1], 2: stop}, follow=False)
    history, weights = fit(folder, follow=False)
    assert history["rows"] == [32] * 6
    assert "leaves out 1 more file" in caplog.text
    assert_close(weights, expected_weights(folder))
    with pytest.raises(InputError, match="set follow and raise epochs"):
        fit(folder, follow=False, epochs=8)
    history, weights = fit(folder, epochs=8)
    assert history["rows"][6:] == [56, 56]
    assert_close(weights, expected_weights(folder))


MISFITS = {
    "has no field|there is no field": {"x": rows(0, 5)["x"]},
    r"have \(4,\)": rows(0, 5) | {"x": np.zeros((5, 4))},
    "NaN or infinity in 'y'": rows(0, 5) | {"y": np.full((5, 2), np.nan)},
    "loss of its rows is inf": rows(0, 5) | {"y": np.full((5, 2), 1e200)},
    "complex": rows(0, 5) | {"x": np.zeros((5, 3), complex)},
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_file_that_does_not_fit_is_left_out_with_one_message(folder, caplog, reason):

    def add_misfit():
        path = write_h5(folder / "misfit.h5", **MISFITS[reason])
        os.utime(path, (0, 0))
        path.rename(folder / "shards/misfit.h5")

    with pytest.raises(Interrupted):
        fit(folder, growing(folder) | {3: add_misfit, 4: stop})
    history, _ = fit(folder)
    assert history["rows"][-1] == 57
    assert caplog.text.count("is left out") == caplog.text.count("misfit.h5") == 1
    (said,) = [why for one in recorded(folder / "run") for why in one["left_out"].values()]
    assert re.search(reason, said)


def labelled(folder):
    def add(first, highest):
        with ShardWriter(folder) as writer:
            writer.append(x=rows(first, 20)["x"], y=np.minimum(np.arange(20), highest))

    if join().rank == 0:
        add(0, 1)
    events = after_epochs({1: lambda: [add(20, 1), add(40, 2), add(60, 1)]})
    settings = QUIET | {"loss": "cross_entropy", "follow": True, "epochs": 2}
    return DistributedTrainer(epoch_callbacks=events, **settings).fit(folder)["rows"]


@pytest.mark.main_on_ranks
def test_only_the_file_with_a_label_beyond_the_classes_is_left_out(tmp_path):
    assert on_ranks(2, labelled, tmp_path) == [[20, 60]] * 2


def test_a_target_that_only_later_files_have_is_predicted(tmp_path):
    first = rows(0, 20)
    first["y"][:, 1] = np.nan
    with ShardWriter(tmp_path) as writer:
        writer.append(**first)
    events = after_epochs({1: lambda: add_shard(tmp_path, 20, 20)})
    settings = QUIET | {"nan_as_missing": True, "follow": True, "epochs": 2}
    (trainer := DistributedTrainer(epoch_callbacks=events, **settings)).fit(tmp_path)
    assert np.isfinite(trainer.predict(first["x"])).all()


def test_other_names_of_a_file_and_validation_files_are_not_taken_in(folder):
    valid = folder / "shards/valid-0.h5"
    os.utime(write_h5(valid, **rows(900, 7)), (0, 0))

    def add():
        (folder / "shards/latest.h5").symlink_to(path := add_shard(folder / "shards", 40, 10))
        for old in (path, write_h5(folder / "shards/valid-1.h5", **rows(910, 7))):
            os.utime(old, (0, 0))
        (folder / "shards/log.txt").write_text("step 50")

    history, _ = fit(folder, {1: add}, valid=f"{folder}/shards/valid-*.h5", valid_fraction=0)
    assert (history["rows"][-1], history["valid_rows"][-1]) == (50, 7)


def test_a_run_waits_for_enough_whole_files(tmp_path, caplog):
    def simulate():
        add_shard(tmp_path / "shards", 0, 1)  # which cannot be split
        (tmp_path / "shards/shard-00001-00000.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
        time.sleep(0.6)
        add_shard(tmp_path / "shards", 1, 39)

    (writer := threading.Timer(0.5, simulate)).start()
    history, _ = fit(tmp_path, epochs=2)
    writer.join()
    assert history["rows"] == [32, 32]
    assert caplog.text.count("Waiting for data") == 1


def test_the_wait_ends_if_nothing_comes_and_a_wrong_field_is_not_waited_for(folder):
    with pytest.raises(InputError, match=r"Nothing new has come for 1 s.*no whole file"):
        fit(folder / "elsewhere", stall_timeout="1s")
    with pytest.raises(InputError, match="no field 'z'"):
        fit(folder, targets="z")


def lagging_host(folder):
    """Rank 1 sees a new file only from its third look on, as through a cache of NFS."""
    if join().rank == 1:
        real, looks = admission.state_of, []

        def state_of(path):
            looks.append(path)
            return None if "00008" in path and looks.count(path) < 3 else real(path)

        admission.state_of = state_of
    return fit(folder, {1: growing(folder)[1]})[0]["rows"]


def test_a_file_is_taken_in_once_all_ranks_see_it(folder):
    assert on_ranks(2, lagging_host, folder) == [[32, 32, 32, 56, 56, 56]] * 2


def test_the_best_weights_are_validated_again_on_the_new_rows(folder):
    """Later rows are harder, so that no later number is as low as those of the first rows."""

    def add_noisy():
        noisy = rows(40, 200)
        noisy["y"] += np.random.default_rng(0).normal(size=(200, 2))
        os.utime(write_h5(folder / "shards/noisy.h5", **noisy), (0, 0))

    history, weights = fit(folder, {2: add_noisy}, patience=3, epochs=8)
    assert min(history["valid_loss"][2:]) > max(history["valid_loss"][:2])
    kept = summary(folder / "run")["kept_epoch"]
    assert kept == 3 + np.argmin(history["valid_loss"][2:])
    steps = metrics(folder / "run")[kept - 1]["step"]
    assert_close(weights, plain_weights(folder / "run", small_net(), steps, 16, 0.01))


def test_a_best_epoch_on_fewer_rows_wins_if_it_is_still_the_best(folder):
    schedule = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 300)  # noqa: E731
    history, _ = fit(folder, {2: growing(folder)[1]}, patience=2, schedule=schedule)
    _, held = map(torch.tensor, rows_of_pass(folder / "run", 3))
    errors = load_model(folder / "run", small_net())(held[:, :3]) - held[:, 3:]
    found = summary(folder / "run")
    assert (found["kept_epoch"], found["epochs"]) == (2, 4)
    assert_close(found["best_loss"], errors.square().mean().item())
    assert found["valid_loss"] == found["best_loss"] != history["valid_loss"][1]


@pytest.mark.cpu_only("a thread of the test loads models on the CPU")
def test_a_whole_model_can_be_loaded_and_exported_at_any_moment(folder):
    run, loaded, is_over = folder / "run", [], threading.Event()

    def simulate():
        while not is_over.is_set():
            loaded.append(flat(torch.nn.ModuleList([load_model(run)])))

    def export():
        assert main(["export", *flags(run=run, format="torchscript", out=folder / "model.pt")]) == 0
        exported.append(torch.jit.load(folder / "model.pt")(torch.ones(1, 3)))

    exported, reader = [], threading.Thread(target=simulate)
    events = {2: export, 3: reader.start, 60: lambda: (is_over.set(), reader.join(), export())}
    settings = SETTINGS | {"checkpoint_every": 1, "keep_checkpoints": 1, "epochs": 60, "out": run}
    DistributedTrainer(epoch_callbacks=after_epochs(events), **settings).fit(folder / "shards")
    assert len({weights.tobytes() for weights in loaded}) > 2
    assert not torch.equal(*exported)


def test_a_following_run_has_a_checkpoint_from_its_first_step_on(folder):
    fit(folder, epochs=1)
    assert (folder / "run/checkpoints/step-000000001.pt").exists()


def test_what_cannot_follow_is_refused():
    with pytest.raises(InputError, match="follow needs paths"):
        DistributedTrainer(follow=True).fit(rows(0, 8))
    with pytest.raises(InputError, match="Set epoch_steps"):
        DistributedTrainer(follow=True, schedule="cosine", batch_step=True)
