"""What makes a run that run. A folder resumes only under the same identity."""

import json
from pathlib import Path

from hpctrain.base.units import parse_size
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.optimizers import optimizer_choices
from hpctrain.models.scaled import State
from hpctrain.optim.spec_parser import OptimizerLine
from hpctrain.runs import code_copy, saving
from hpctrain.runs.folder import CODE_FILES, KNOWN_BY, RunFolder
from hpctrain.runs.hidden_text import Hidden
from hpctrain.runs.writer import ORDER_KEY
from hpctrain.settings.checking import NAMING_CODE
from hpctrain.settings.definitions import is_free
from hpctrain.settings.run_spec import description_of


def identity_of(builder: JobBuilder, with_data: bool = True) -> State:
    """Return the run's identity, which is complete on rank 0. Collective.

    `with_data` adds the data's fingerprints, which need the checksums of all values.
    """
    spec, group = builder.spec, builder.runtime.group
    found = {name: value for name, value in spec.settings.model_dump().items() if not is_free(name)}
    found["memory_budget"] = parse_size(found["memory_budget"])
    for name in (*NAMING_CODE, "init_from"):  # a project may move to another folder
        found[name] = found[name] and Path(found[name]).name
    for name in found.keys() & spec.objects.keys():
        if (whole := description_of(spec[name], with_text=True)) != getattr(spec.settings, name):
            found[name] = Hidden(Path(whole).name if name in NAMING_CODE else whole)
    choices = optimizer_choices(spec).values()
    if all(isinstance(choice, OptimizerLine) for choice in choices):
        found["optimizer"] = "; ".join(map(str, choices))
    if source := spec.settings.init_from:  # which may have been moved, trained on or removed since
        checksum = saving.checksum(
            Path(source) if Path(source).is_file() else RunFolder(source).model
        )
        found["the source of init_from"] = {KNOWN_BY: [source, checksum] if checksum else [source]}
    found |= builder.descriptions
    found[CODE_FILES] = code_copy.digests_of(spec.code)
    found["a transform"] = spec.transform is not None
    found[ORDER_KEY] = builder.order_version

    def of_data() -> State:
        facts: State = {"validation data": builder.valid is not None}
        for name, loader in (("training", builder.train), ("validation", builder.valid)):
            for key, value in (loader.fingerprint() if loader and with_data else {}).items():
                facts[f"{key} ({name} data)"] = value
        return facts

    if spec.settings.per_rank:
        everyone = group.allgather(group.run_on_all(of_data))
        found |= {key: [facts.get(key) for facts in everyone] for key in everyone[0]}
    else:
        found |= group.run_on_root(of_data)
    return {
        key: value if isinstance(value, Hidden) else json.loads(json.dumps(value))
        for key, value in found.items()
    }
