"""What makes a run that run. A folder resumes only under the same identity."""

import json
from pathlib import Path
from typing import Any

from hpctrain.builders.jobs import Ingredients
from hpctrain.data.order import ORDER_VERSION
from hpctrain.optim.lines import OptimizerLine
from hpctrain.settings.schema import is_free
from hpctrain.units import parse_size


def identity_of(parts: Ingredients) -> dict[str, Any]:
    """Complete on rank 0. Collective."""
    spec, group = parts.spec, parts.runtime.group
    found = {name: value for name, value in spec.settings.model_dump().items() if not is_free(name)}
    found["memory_budget"] = parse_size(found["memory_budget"])
    for name in ("model", "loss", "init_from"):  # a project may move to another folder
        found[name] = found[name] and Path(found[name]).name
    if all(isinstance(spec, OptimizerLine) for spec in parts.optimizers.values()):
        found["optimizer"] = "; ".join(map(str, parts.optimizers.values()))
    found["a transform"] = spec.transform is not None
    found["the version of the row order"] = ORDER_VERSION

    def of_data() -> dict[str, Any]:
        facts: dict[str, Any] = {"validation data": parts.valid is not None}
        for name, loader in (("training", parts.train), ("validation", parts.valid)):
            for key, value in (loader.fingerprint() if loader else {}).items():
                facts[f"{key} ({name} data)"] = value
        return facts

    if spec.settings.per_rank:
        everyone = group.allgather(group.run_on_all(of_data))
        found |= {key: [facts.get(key) for facts in everyone] for key in everyone[0]}
    else:
        found |= group.run_on_root(of_data)
    return json.loads(json.dumps(found))


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """A setting that a later release added is absent from an older run, and not a difference."""
    return [
        f"{name} was {json.dumps(theirs[name])} and is now {json.dumps(value)}"
        for name, value in ours.items()
        if name in theirs
        and json.dumps(theirs[name], sort_keys=True) != json.dumps(value, sort_keys=True)
    ]
