"""The page on pretrained models, with a tiny GPT-2 in place of a downloaded one.

Tests import transformers themselves, since that takes seconds that collecting should not.
"""

import runpy

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, load_model
from tests.manual.pages import run_page
from tests.support import ROOT, hpctrain, write_h5
from tests.training import assert_close, flags, flat, metrics

EXAMPLE = ROOT / "docs" / "examples" / "language_model.py"
WORDS, LENGTH = 20, 8


def save_base(folder, dropout):
    import transformers

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": WORDS, "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, **rates, initializer_range=0.3, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).double().save_pretrained(folder)


def write_tokens(path, lengths):
    """Each row counts upwards from some word."""
    first = np.random.default_rng(0).integers(WORDS, size=(len(lengths), 1))
    mask = np.arange(LENGTH) < np.array(lengths)[:, None]
    ids = (first + np.arange(LENGTH)) % WORDS * mask
    fields = {"input_ids": ids, "attention_mask": mask * 1, "labels": np.where(mask, ids, -100)}
    write_h5(path, **{name: values.astype("int32") for name, values in fields.items()})
    return {name: torch.tensor(values) for name, values in fields.items()}


def plain_steps(base, batch, steps):
    torch.manual_seed(0)
    model, losses = runpy.run_path(str(EXAMPLE))["lora"](base), []
    first = {name: values.clone() for name, values in model.state_dict().items()}
    for _ in range(steps):
        model.zero_grad()
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        losses.append(loss.item())
    return first, model, losses


@pytest.mark.parametrize("ranks", [None, 3])
def test_the_update_is_that_of_plain_pytorch_on_the_whole_batch(ranks, tmp_path):
    base, data, run = tmp_path / "base", tmp_path / "tokens.h5", tmp_path / "run"
    save_base(base, dropout=0.0)
    batch = write_tokens(data, [8, 7, 8, 2, 5, 1, 1])  # the last rank has nothing to predict
    first, expected, losses = plain_steps(base, batch, steps=3)
    torch.save(first, tmp_path / "first.pt")
    settings = flags(
        train=data,
        inputs=["input_ids", "attention_mask"],
        targets="labels",
        model=f"{EXAMPLE}:lora",
        model_args=f"base={base}",
        objective=f"{EXAMPLE}:next_token",
        init_from=tmp_path / "first.pt",
        optimizer="sgd lr=1",
        batch_size=7,
        shuffle=False,
        epochs=3,
        report=False,
        out=run,
    )
    hpctrain("fit", *settings, ranks=ranks)
    # Hugging Face computes its loss in float32.
    assert_close([line["train_loss"] for line in metrics(run)], losses, 1e-6)
    assert_close(flat(load_model(run)), flat(expected), 1e-6)
    assert losses[-1] < losses[0] - 0.01


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_page_predicts_what_its_adapter_gives_in_peft(is_whole, run_here, tmp_path):
    import peft
    import transformers

    save_base(tmp_path / "base", dropout=0.1)
    batch = write_tokens(tmp_path / "tokens.h5", [8, 5, 3, 6] * 10)
    if is_whole:
        run_page("pretrained.md", tmp_path)
    else:
        run_here("pretrained.md", changes={"--epochs 5": "--epochs 1 --report false"})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = model(**batch).loss
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")(**batch)
    assert tuned.loss < before - (0.05 if is_whole else 0)
    with h5py.File(tmp_path / "scores.h5") as file:
        assert_close(file["logits"], tuned.logits.detach(), 1e-6)


@pytest.mark.slow
def test_a_classifier_needs_no_objective(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        **sizes, vocab_size=WORDS, num_hidden_layers=1, initializer_range=0.5
    )
    model = transformers.BertForSequenceClassification(config).double()
    batch = write_tokens(tmp_path / "tokens.h5", [8, 5, 3, 6])
    batch["labels"] = batch["input_ids"][:, 0] % 2
    settings = {"inputs": ["attention_mask", "input_ids"], "targets": "labels", "epochs": 1}
    history = DistributedTrainer(model, loss="cross_entropy", **settings).fit(batch, batch)
    assert_close(history["valid_loss"][-1], model.eval()(**batch).loss.item())
