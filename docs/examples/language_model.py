"""A Hugging Face causal language model with LoRA, for `--model` and `--objective`."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def lora(base, rank=8):
    """`base` is a name on the hub, or a folder that `save_pretrained` has written."""
    model = AutoModelForCausalLM.from_pretrained(base, use_cache=False)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank)).train()


def next_token(model, batch):
    """The model's own loss is a mean over the labelled tokens, so it comes with their count."""
    labels = batch["labels"].long()
    output = model(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels
    )
    return output.loss, (labels[:, 1:] != -100).sum()  # nothing predicts a row's first token
