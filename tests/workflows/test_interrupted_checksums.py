"""A warning that comes while the checksums of streaming data are taken does not lose the job."""

import json
import signal

import numpy as np
import pytest

from hpctrain import DistributedTrainer, Interrupted
from hpctrain.cluster import signals
from hpctrain.data import ShardedDataset
from hpctrain.data.reader import checksums
from hpctrain.data.reader.digests import checksum
from hpctrain.distributed.startup import join
from hpctrain.runs.attempts import CACHED_CHECKSUMS, _reason_to_give_up
from tests.ranks import on_ranks
from tests.support import write_h5

FILES, ROWS = 4, 500  # Each file is one block.


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Run the job, with a warning during the nth block, and return how many blocks it read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "FEWEST_CACHED_BYTES", 0)
    monkeypatch.setattr(signals, "_SHORT_PASS_SECONDS", 0)
    values = np.random.default_rng(0).normal(size=(FILES, ROWS, 5)).astype("f4")
    files = [write_h5(tmp_path / f"{n}.h5", x=v[:, :4], y=v[:, 4:]) for n, v in enumerate(values)]

    def run(warned_in_block=None, epochs=1):
        blocks = []

        def counting(values, before):
            if values.shape[1] == 4:
                blocks.append(len(values))
                if len(blocks) == warned_in_block:
                    signal.raise_signal(signal.SIGUSR1)
            return checksum(values, before)

        monkeypatch.setattr(checksums, "checksum", counting)
        trainer = DistributedTrainer(
            out=str(tmp_path / "run"),
            epochs=epochs,
            batch_size=250,
            valid_fraction=0,
            memory_budget="32KiB",
            report=False,
        )
        if warned_in_block:
            with pytest.raises(Interrupted):
                trainer.fit(files)
        else:
            trainer.fit(files)
        return len(blocks)

    return run


def summary_in(folder):
    return json.loads((folder / "run/summary.json").read_text())


def test_each_attempt_stops_at_its_warning_and_the_next_reads_only_the_rest(attempt, tmp_path):
    assert attempt(warned_in_block=1) == 1
    assert summary_in(tmp_path)["status"] == "interrupted"
    assert attempt(warned_in_block=2) == 2
    summary = summary_in(tmp_path)
    assert [one["ended"] for one in summary["attempts"]] == ["interrupted"] * 2
    assert _reason_to_give_up(summary["attempts"], summary, most=10) is None
    assert attempt() == FILES - 3
    assert summary_in(tmp_path)["status"] == "finished"
    assert "digest of the values (training data)" in (tmp_path / "run/run.json").read_text()


def test_a_run_with_results_keeps_them_when_it_is_stopped_in_its_checksums(attempt, tmp_path):
    attempt()
    kept = [tmp_path / "run" / name for name in ("run.json", "metrics.jsonl", "config.yaml")]
    before = [path.read_bytes() for path in kept]
    for cached in (tmp_path / "cache").rglob("*.npz"):
        cached.unlink()
    assert attempt(warned_in_block=1, epochs=2) == 1
    assert [path.read_bytes() for path in kept] == before
    summary = summary_in(tmp_path)
    assert (summary["status"], summary["step"]) == ("interrupted", 8)
    assert summary["attempts"][-1]["from_step"] == 8
    assert attempt(epochs=2) == FILES - 1
    assert summary_in(tmp_path)["step"] == 16


@pytest.mark.parametrize(
    ("progress", "gives_up"),
    [((True, True), False), ((False, True), False), ((True, False), False), ((False, False), True)],
)
def test_a_job_is_given_up_only_after_two_attempts_without_progress(progress, gives_up):
    attempts = [{"from_step": 0, "ended": "requeued", CACHED_CHECKSUMS: made} for made in progress]
    assert bool(_reason_to_give_up(attempts, {"step": 0}, most=10)) == gives_up


def stopped_on_the_last_rank(files):
    group, this_pass = join(), checksums.ChecksumPass()
    data = ShardedDataset(files, "x", group, memory_budget="4KiB")
    this_pass.should_stop = lambda: group.rank == 1
    data.reader.pin_values(group, this_pass)
    data.reader.pin_values(group, again := checksums.ChecksumPass())
    return this_pass.was_stopped, again.was_stopped, data.fingerprint()


def test_all_ranks_stop_if_one_is_warned_and_a_later_pass_completes_the_checksums(tmp_path):
    files = [write_h5(tmp_path / f"{n}.h5", x=np.full((ROWS, 4), n)) for n in range(FILES)]
    whole = ShardedDataset(files, "x", memory_budget="4KiB").fingerprint()
    assert on_ranks(2, stopped_on_the_last_rank, files) == [(True, False, whole)] * 2
