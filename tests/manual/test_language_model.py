"""The page on pretrained models, with a tiny GPT-2 in place of a downloaded one."""

import runpy

import numpy as np
import pytest
import torch

from hpctrain import load_model
from tests.manual.test_docs import run_page
from tests.support import ROOT, hpctrain, write_h5
from tests.training import assert_close, flags, flat, metrics

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

EXAMPLE = ROOT / "docs" / "examples" / "language_model.py"
WORDS, LENGTH = 20, 8


def save_base(folder, dropout):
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


def plain_steps(base, batch, rates):
    torch.manual_seed(0)
    model, losses = runpy.run_path(str(EXAMPLE))["lora"](base), []
    first = {name: values.clone() for name, values in model.state_dict().items()}
    for rate in rates:
        model.zero_grad()
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])
        loss.backward()
        torch.optim.SGD(model.parameters(), rate).step()
        losses.append(loss.item())
    return first, model, losses


@pytest.mark.parametrize("ranks", [None, 3])
def test_the_update_is_that_of_plain_pytorch_on_the_whole_batch(ranks, tmp_path):
    base, data, run = tmp_path / "base", tmp_path / "tokens.h5", tmp_path / "run"
    save_base(base, dropout=0.0)
    batch = write_tokens(data, [8, 7, 8, 2, 5, 1, 1])  # the last rank has nothing to predict
    first, expected, losses = plain_steps(base, batch, rates=[1.0] * 3)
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


def test_the_page_makes_an_adapter_that_peft_loads(tmp_path):
    save_base(tmp_path / "base", dropout=0.1)
    batch = write_tokens(tmp_path / "tokens.h5", [8, 5, 3, 6] * 10)
    run_page("pretrained.md", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = model(**batch).loss
    assert peft.PeftModel.from_pretrained(model, tmp_path / "adapter")(**batch).loss < before - 0.05
