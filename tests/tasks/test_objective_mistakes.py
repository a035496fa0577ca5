"""An objective that cannot work gets one clear error, on all ranks and before an epoch is spent."""

import numpy as np
import pytest

from hpctrain import Compare, DistributedTrainer
from tests.ranks import caught, on_ranks
from tests.tasks.test_objective import DATA, QUIET
from tests.training import small_net


def errors_of(model, batch):
    return (model(batch["x"]) - batch["y"]).square()


PRIVATE_GENERATOR = np.random.default_rng(0)
MISTAKES = {
    "It is of type NoneType": (lambda m, b: None, {}),
    "term a: It is of type float": (lambda m, b: {"a": 1.0}, {}),
    "It is of type tuple": (lambda m, b: (errors_of(m, b),) * 3, {}),
    "weights have a gradient": (lambda m, b: (errors_of(m, b).mean(), errors_of(m, b).mean()), {}),
    "A weight is negative": (lambda m, b: (errors_of(m, b), -b["y"].abs()), {}),
    "need names, and have [1]": (lambda m, b: {1: errors_of(m, b)}, {}),
    "need names, and have []": (lambda m, b: {}, {}),
    "has shape [rows, 2] but the target": (lambda m, b: Compare(m(b["x"]), b["y"][:, 0]), {}),
    "for 'why', which is not among": (lambda m, b: b["why"], {}),
    "must take (model, batch)": (lambda output: output, {}),
    "gave the terms 1 for one micro-batch and the terms 2": (
        lambda m, b, step: {str(step): errors_of(m, b)}, {}
    ),
    "the terms a, b for one micro-batch and the terms a for another": (
        lambda m, b, step: dict.fromkeys("ab"[: 1 + (step < 3)], errors_of(m, b)), {}
    ),
    "loss_weights names 'froces', which is no term. Did you mean forces?": (
        lambda m, b: {"forces": errors_of(m, b)}, {"loss_weights": {"froces": 2}}
    ),
    "loss_weights names 'z'": (None, {"loss_weights": {"z": 2}}),
    "nothing to train for": (lambda m, b: {"a": errors_of(m, b)}, {"loss_weights": {"a": 0}}),
    "monitor names 'valid_loss/b'": (lambda m, b: {"a": errors_of(m, b)}, {"monitor": "loss/b"}),
    "Add max_error to metrics": (None, {"monitor": "max_error"}),
    "an objective with a Compare term": (errors_of, {"metrics": "nrmse"}),
    "must give its loss as Compare(output, target)": (errors_of, {"optimizer": "kalman"}),
    "Draw random numbers from the global generators": (
        lambda m, b: {"a": errors_of(m, b), "b": (errors_of(m, b), PRIVATE_GENERATOR.random())},
        {"step_freq": 4},
    ),
}  # fmt: skip


def refusal(objective, settings):
    epochs = []
    settings = QUIET | {"batch_size": 2, "epoch_callbacks": lambda *_: epochs.append(1)} | settings
    message = caught(
        lambda: DistributedTrainer(small_net(), objective=objective, **settings).fit(DATA, DATA)
    )
    assert not epochs
    return message


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_refused_before_an_epoch_is_spent(words):
    message = refusal(*MISTAKES[words])
    assert message.startswith("InputError")
    assert words in message


def refusals_on_ranks():
    rank = DistributedTrainer().rank

    def on_rank_one(at, wrong):
        def objective(model, batch, step):
            terms = dict.fromkeys("ab", errors_of(model, batch))
            return wrong(terms) if (rank, step) == (1, at) else terms

        return refusal(objective, {})

    found = {words: refusal(*mistake) for words, mistake in MISTAKES.items()}
    for at in (1, 3):
        found["names", at] = on_rank_one(at, lambda terms: {"c": terms["a"]})
        found["type", at] = on_rank_one(at, lambda terms: "a")
        found["error", at] = on_rank_one(at, lambda terms: 1 / 0)
        found["nan", at] = on_rank_one(at, lambda terms: terms | {"b": terms["b"] * np.nan})
    return found


def test_mistakes_reach_all_ranks_also_idle_ones():
    for found in on_ranks(3, refusals_on_ranks):
        for words in MISTAKES:
            assert words in found[words]
        for at in (1, 3):
            assert "the terms a, b for one micro-batch and the terms c" in found["names", at]
            assert "It is of type str" in found["type", at]
            assert "division by zero" in found["error", at]
            assert f"At step {at}, in epoch 1, the loss is nan on rank 1, in b" in found["nan", at]
