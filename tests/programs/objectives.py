"""Code that settings name."""

from hpctrain import Compare


def terms(model, batch):
    output = model(batch["x"])
    return {"<b>fit</b>": Compare(output, batch["y"]), "calm": output.square()}


def closeness(output, target):
    return -(output - target).abs().sum(1)


def clip(model):
    model.layers[0].weight.clamp_(-0.1, 0.1)
