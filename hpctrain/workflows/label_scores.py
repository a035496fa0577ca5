"""The validation metrics of the final weights, for each value of the field `metrics_by`."""

from hpctrain.base.errors import InputError, blaming
from hpctrain.builders.fields import field_for
from hpctrain.data.dataset import with_reader
from hpctrain.data.reader.selection import Selection
from hpctrain.data.splits import rows_by_label
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.shards import ShardLoader
from hpctrain.settings.definitions import Settings
from hpctrain.train.evaluation import evaluate
from hpctrain.train.job import Job


def labelled_rows(settings: Settings, valid: Loader | None, group: Group) -> dict[str, Selection]:
    """Return the validation rows of each label, or nothing without `metrics_by`. Collective."""
    if not (name := settings.metrics_by):
        return {}
    if not isinstance(valid, ShardLoader) or settings.per_rank:
        raise InputError(
            "metrics_by needs validation data in files that all ranks share. Set valid or "
            "valid_fraction, or call evaluate for each part of your data."
        )
    has_frames = settings.window and name not in settings.constants
    label = field_for(name, range(1) if has_frames else None, settings, optional=True)
    with blaming(f"metrics_by {name}"):
        return rows_by_label(valid.data, label, group)


def scores_by_label(job: Job, labels: dict[str, Selection]) -> dict[str, dict[str, float]]:
    """Validate on each label's rows by themselves. Collective."""
    valid, found = job.valid, {}
    assert isinstance(valid, ShardLoader)
    for label, rows in labels.items():
        part = ShardLoader(
            with_reader(valid.data, valid.data.reader.narrowed(rows)), valid.batching
        )
        # Without the metrics that were asked for, which a single label's rows may not suit.
        scores = evaluate(job.task, part, job.group, job.progress.reached, seed=job.seed) or {}
        found[label] = {f"valid_{name}": value for name, value in scores.items()}
    return found
