"""Metrics against scikit-learn and The Well's values."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError
from tests.ranks import on_ranks
from tests.support import shared, write_h5
from tests.training import assert_close

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(101, 4)).round(1)  # with ties
VALUES = SCORES + RANDOM.normal(size=SCORES.shape)
LABELS = np.where(RANDOM.random(SCORES.shape) < 0.2, np.nan, VALUES > 0.5)
LABELS[:, 3] = 0  # a task that cannot be scored
CLASSES, WEIGHTS = VALUES.argmax(1), RANDOM.integers(0, 4, 101).astype(float)


class Echo(nn.Module):
    """Its inputs are its predictions."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, *inputs):
        return inputs[0] if len(inputs) == 1 else inputs


def scores_of(data, **settings):
    return DistributedTrainer(Echo(), batch_size=16, **settings).evaluate(data)


def relative(output, target):
    return (output - target).norm(dim=1) / target.norm(dim=1)


def two_terms(model, batch):
    output, target = model(batch["x"]), batch["y"]
    positive = target[:, 0] > 0
    return {"all": Compare(output, target), "some": Compare(output[positive], target[positive])}


def all_scores():
    import torchmetrics

    areas = ["roc_auc", "pr_auc"]
    own = [relative, "max_error", torchmetrics.PearsonCorrCoef(4), torchmetrics.SpearmanCorrCoef(4)]
    two = {"x": SCORES[:, :1], "z": 9 * SCORES[:, 1:], "a": VALUES[:, :1], "b": 9 * VALUES[:, 1:]}
    auroc = {"area": torchmetrics.AUROC("binary")}
    binary = {"loss": "bce", "nan_as_missing": True}
    classes = {"loss": "cross_entropy", "metrics": areas}
    return {
        "tasks": scores_of((SCORES, LABELS), **binary, metrics=areas),
        "classes": scores_of((SCORES, CLASSES, WEIGHTS), **classes, weights="w"),
        "two classes": scores_of((SCORES[:, :2], CLASSES % 2), **classes),
        "one task": scores_of((SCORES[:, 0], LABELS[:, 0]), **binary, metrics=auroc),
        "values": scores_of((SCORES, VALUES), metrics=own),
        "targets": scores_of(two, inputs=["x", "z"], targets=["a", "b"], metrics="max_error"),
        "terms": scores_of((SCORES, VALUES), objective=two_terms, metrics=[relative]),
        "few rows": scores_of((SCORES[:2], VALUES[:2]), metrics=own[:2]),
    }


@pytest.fixture(scope="module", params=[1, 3])
def found(request):
    return all_scores() if request.param == 1 else on_ranks(3, all_scores)[2]


def softmax(scores):
    return torch.tensor(scores).softmax(1).numpy()


@pytest.mark.parametrize(
    ("name", "area"), [("roc_auc", sk.roc_auc_score), ("pr_auc", sk.average_precision_score)]
)
def test_areas_are_means_over_tasks_without_missing_labels(found, name, area):
    known = ~np.isnan(LABELS)
    by_task = [area(LABELS[known[:, i], i], SCORES[known[:, i], i]) for i in range(3)]
    assert_close(found["tasks"][name], np.mean(by_task))
    weighted = area(np.eye(4)[CLASSES], softmax(SCORES), sample_weight=WEIGHTS)
    assert_close(found["classes"][name], weighted, 1e-3)  # rounding breaks ties in other ways
    assert_close(found["two classes"][name], area(CLASSES % 2, softmax(SCORES[:, :2])[:, 1]), 2e-3)


def test_functions_and_torchmetrics_see_all_rows(found):
    from scipy.stats import pearsonr, spearmanr

    scores, errors = found["values"], np.linalg.norm(SCORES - VALUES, axis=1)
    by_row = errors / np.linalg.norm(VALUES, axis=1)
    assert_close(scores["relative"], by_row.mean())
    assert_close(found["few rows"]["relative"], by_row[:2].mean())
    assert_close(scores["max_error"], sk.max_error(VALUES.ravel(), SCORES.ravel()))
    for name, correlation in (("pearson", pearsonr), ("spearman", spearmanr)):
        by_column = [correlation(SCORES[:, i], VALUES[:, i]).statistic for i in range(4)]
        assert_close(scores[f"{name}_corr_coef"], np.mean(by_column), 1e-6)
    known = ~np.isnan(LABELS[:, 0])
    assert_close(
        found["one task"]["area"], sk.roc_auc_score(LABELS[known, 0], SCORES[known, 0]), 1e-6
    )


def test_each_target_and_compared_term_has_its_metrics(found):
    positive = VALUES[:, 0] > 0
    parts = {
        ("targets", "a"): (VALUES[:, :1], SCORES[:, :1]),
        ("targets", "b"): (9 * VALUES[:, 1:], 9 * SCORES[:, 1:]),
        ("terms", "some"): (VALUES[positive], SCORES[positive]),
    }
    for (case, name), pair in parts.items():
        scores = found[case]
        assert_close(scores[f"rmse/{name}"], np.sqrt(sk.mean_squared_error(*pair)))
        assert_close(scores[f"mae/{name}"], sk.mean_absolute_error(*pair))
        assert_close(scores[f"r2/{name}"], sk.r2_score(*pair, multioutput="variance_weighted"))
    assert_close(found["targets"]["max_error/a"], sk.max_error(VALUES[:, 0], SCORES[:, 0]))
    assert "rmse/y" not in found["values"]


def scores_of_fields(oracle, folder):
    """Once with a row for each frame, and once with a window whose steps are the leads."""
    fields, names = oracle["fields"], ["nrmse", "vrmse"]
    predicted, true = (np.moveaxis(oracle[side], -1, 0) for side in ("prediction", "target"))
    inputs = [f"predicted {field}" for field in fields]
    frames = dict(zip(inputs + fields, np.r_[predicted, true].reshape(8, 6, 2, 3), strict=True))
    by_frame = scores_of(frames, inputs=inputs, targets=fields, metrics=names)
    return by_frame, scores_of(folder, inputs=fields, targets=fields, window=[2, 2], metrics=names)


@pytest.mark.parametrize("ranks", [1, 3])
def test_relative_errors_of_fields_are_those_of_the_well(ranks, tmp_path):
    oracle = json.loads(shared("oracles/field_metrics.json").read_text())
    for sample, steps in enumerate(np.concatenate([oracle["prediction"], oracle["target"]], 1)):
        by_field = dict(zip(oracle["fields"], np.moveaxis(steps, -1, 0), strict=True))
        write_h5(tmp_path / f"{sample}.h5", **by_field)
    both = (
        scores_of_fields(oracle, tmp_path)
        if ranks == 1
        else on_ranks(3, scores_of_fields, oracle, tmp_path)[0]
    )
    for scores in both:
        for name in ("nrmse", "vrmse"):
            expected = oracle["expected"][name]
            assert_close(
                [scores[f"{name}/{f}"] for f in oracle["fields"]], expected["by_field"], 1e-9
            )
            assert_close(scores[name], expected["overall"], 1e-9)


def test_a_missing_point_is_left_out_of_its_frame():
    true = VALUES.copy()
    true[::2, 1], true[5] = np.nan, np.nan
    scores = scores_of((SCORES, true), nan_as_missing=True, metrics="vrmse")
    true, errors = np.delete(true, 5, 0), np.delete(SCORES - true, 5, 0)
    by_row = np.sqrt(np.nanmean(errors**2, 1) / (np.nanvar(true, 1, ddof=1) + 1e-7))
    assert_close(scores["vrmse"], by_row.mean())


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({"metrics": "roc_auc"}, (SCORES, VALUES), "it is for labels of 0 and 1"),
        ({"metrics": "nrmse", "loss": "cross_entropy"}, (SCORES, CLASSES), "it is for values"),
        ({"metrics": "vrmse"}, (SCORES[:, 0], VALUES[:, 0]), "several values in each row"),
        ({"metrics": "auc"}, (SCORES, VALUES), "Did you mean"),
        ({"metrics": nn.functional.l1_loss}, (SCORES, VALUES), "a value for each row"),
        ({"metrics": [relative, relative]}, (SCORES, VALUES), "cannot be named 'relative'"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(settings, data, words):
    with pytest.raises(InputError, match=words):
        scores_of(data, **settings)
