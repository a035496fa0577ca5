"""Every setting, with its type, default and meaning. Flags and the reference come from here."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from hpctrain.base.checker import Boolean, OptionalBoolean
from hpctrain.base.options import DEFAULT_EPOCHS, LOSSES
from hpctrain.base.scores import full_key
from hpctrain.settings.values import (
    AutoOrBool,
    Axes,
    Axis,
    Code,
    Count,
    Counts,
    Dates,
    DeviceName,
    Duration,
    GraphsOrBool,
    Keywords,
    Metrics,
    ModelName,
    Natural,
    Number,
    OptimizerLines,
    ScheduleWords,
    Size,
    StepsOrTime,
    Text,
    Texts,
    one_of,
)

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "elu", "gelu", "silu", "linear")


def _setting(
    default: object, meaning: str, section: str = "", free: bool = False, **rules: Any
) -> Any:
    """Declare a setting. A `section` runs until the next, and `free` ones may change on resume."""
    extra: dict[str, Any] = {"section": section, "free": free}
    return Field(default, description=meaning, json_schema_extra=extra, **rules)


def _free(default: object, meaning: str, section: str = "") -> Any:
    return _setting(default, meaning, section, free=True)


class Settings(BaseModel):
    """A run's settings. `checking.make_settings` makes them from what a user gave."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), coerce_numbers_to_str=True
    )

    train: Texts = _free([], "Files, folders or patterns to train on.", "Data")
    inputs: Texts = _setting(["x"], "The fields that the model gets.", min_length=1)
    targets: Texts = _setting(["y"], "The fields that it should give. An objective may need none.")
    weights: Texts = _setting([], "A field of weights per row or element, or one for each target.")
    nan_as_missing: Boolean = _setting(
        False, "Give a weight of 0 to targets that are NaN, or that some files lack."
    )
    period: Dates = _setting(
        [], "START END: take only these times of train. In predict, the forecasts' starts."
    )
    follow: Boolean = _free(
        False, "Begin each pass by taking in the whole files that have appeared under train."
    )
    per_rank: Boolean = _setting(False, "In Python, each rank brings its own data.")

    valid: Texts = _free([], "Files, folders or patterns to validate on.", "Validation")
    valid_period: Dates = _setting(
        [], "START END: validate on these times of valid, or else hold them out of train."
    )
    valid_fraction: Number = _setting(0.0, "Hold out this share of train for validation.", lt=1)
    folds: Annotated[Count, Field(ge=2)] | None = _setting(
        None, "Instead, cut train into this many parts, and validate on one."
    )
    fold: Natural = _setting(0, "Which of the folds, from 0.")
    split_by: Text | None = _setting(
        None, "file, group or a field. Rows that share it stay on one side of the split."
    )
    split_seed: Natural = _setting(0, "Picks the held-out rows, which seed never changes.")
    metrics: Metrics = _free(
        [], "More for validation: nrmse, vrmse, max_error, roc_auc, pr_auc, or file.py:name."
    )
    metrics_by: Text | None = _free(
        None, "A field, such as config_type. At the end, validate on each of its values apart."
    )

    row_axis: Axis = _setting(
        0, "The axis that counts rows; -1 is the last.", "How the files are laid out"
    )
    trajectory_axis: Axis | None = _setting(None, "An axis that counts trajectories.")
    constants: Texts = _setting([], "Fields without rows, repeated for their file or trajectory.")
    pad: Texts = _setting([], "Fields whose rows differ in length between files, to be padded.")
    concatenate: Texts = _setting(
        [], "Fields whose rows lie end to end in a batch, beside FIELD:lengths and FIELD:rows."
    )
    lengths: dict[Text, Text] = _setting(
        {}, "FIELD=LENGTHS: the field's rows lie end to end, and that dataset holds their lengths."
    )
    decode: Boolean = _setting(
        True, "Apply netCDF's packing and fill values, and heed coordinates."
    )

    window: Counts = _setting(
        [], "K M: rows are windows of K steps in and the next M out.", "Time and grids"
    )
    series: Boolean = _setting(False, "The files are consecutive pieces of one trajectory.")
    stride: Count = _setting(1, "The time steps between the starts of windows.")
    dilation: Count = _setting(1, "The time steps between a window's steps.")
    grid_axes: Axes = _setting(
        [], "Which axes of one step are space. The model then maps channels on that grid."
    )
    residual: Boolean = _setting(
        False, "The model gives the change from a target's last input step."
    )
    rollout: Count = _setting(1, "Apply the model this many times, feeding its outputs back.")
    valid_rollout: Count | None = _setting(None, "The same for validation. Unset, rollout.")
    crop: Counts = _setting([], "Train on a patch of this size. Validation takes whole fields.")

    model: ModelName = _setting(
        "mlp", "mlp, hdnnp, or a factory named as file.py:name or package.module:name.", "Model"
    )
    model_args: Keywords = _setting({}, "KEY=VALUE keywords for the factory.")
    hidden: Counts = _setting([64, 64], "The widths of the mlp's hidden layers.")
    activation: Annotated[str, one_of(*_ACTIVATIONS)] = _setting(
        "relu", f"The mlp's activation: {', '.join(_ACTIVATIONS)}."
    )
    init_from: Text | None = _setting(
        None,
        "Start from a run folder's weights and scaling, a .pt or .safetensors file, or a folder "
        "of n2p2's or RuNNer's files.",
    )
    standardize: OptionalBoolean = _setting(
        None, "Scale inputs and regression targets. Unset, true for the mlp and with grid_axes."
    )
    dtype: Annotated[str, one_of("float32", "float64")] | None = _setting(
        None, "float32 or float64. Unset, float32, or what your own model already has."
    )
    members: Annotated[Count, Field(le=10_000)] = _setting(
        1, "Each row goes through the model this many times, with other random numbers."
    )
    constraint: Code | None = _setting(
        None, "A function (outputs, inputs) that corrects each output, as file.py:name."
    )

    loss: Annotated[str, one_of(*LOSSES, or_code=True)] = _setting(
        "mse", f"{', '.join(LOSSES)}, or your own as file.py:name or module:name.", "Loss"
    )
    objective: Code | None = _setting(
        None, "A function (model, batch) that gives the loss's named terms, as file.py:name."
    )
    loss_weights: dict[Text, Number] = _setting(
        {}, "NAME=NUMBER: a term's weight, or else 1. Without objective, each target is a term."
    )
    loss_shares: dict[Text, Annotated[Number, Field(gt=0)]] = _setting(
        {}, "NAME=NUMBER: the share of a term's values that a Kalman update uses. Above 1, per row."
    )
    reduction: Annotated[str, one_of("mean", "sum")] = _setting(
        "mean", "mean or sum of the loss over the global batch."
    )

    optimizer: OptimizerLines = _setting(
        "adam",
        "A name or module:Class or file.py:name, with KEY=VALUE words. Or several optimizer lines.",
        "Updates",
    )
    optimizer_file: Text | None = _setting(
        None, "Read the optimizer from this file, such as an input.nn."
    )
    optimizer_of: dict[Text, Natural] = _setting(
        {}, "PART=N: optimizer N updates the model's parts of that name or pattern."
    )
    lr: Number = _setting(
        0.001,
        "The learning rate, where a line gives none. A new soap run has 0.05. lbfgs has its own.",
    )
    schedule: ScheduleWords | None = _setting(
        None, "inverse, exponential, cosine or plateau, with KEY=VALUE words."
    )
    warmup: Natural = _setting(0, "Updates over which the learning rate rises.")
    batch_step: Boolean = _setting(False, "Change the rate after every update, not every epoch.")
    clip_grad: Annotated[Number, Field(gt=0)] | None = _setting(
        None, "A cap on the norm of the global gradient."
    )
    after_update: Code | None = _setting(
        None, "A function (model) that every rank calls after each update, as file.py:name."
    )
    ema: Annotated[Number, Field(lt=1)] | None = _setting(
        None, "Validate and keep a moving average of the weights, with this decay."
    )
    on_nonfinite: Annotated[str, one_of("stop", "skip")] = _free(
        "stop", "stop or skip, when a step's loss or gradient is NaN or infinite."
    )

    batch_size: Count | None = _setting(
        None, "The rows of all ranks together in one batch. Unset, 64, or all for lbfgs.", "Batches"
    )
    num_batches: Count | None = _setting(None, "Instead, about this many batches in a pass.")
    step_freq: Count = _setting(1, "Batches that one update accumulates.")
    shuffle: Boolean = _setting(True, "Take the rows in a new order in each pass.")
    seed: Natural = _setting(0, "Seeds the model, the shuffle and every random draw.")
    drop_last: Boolean = _setting(False, "Leave out a short last batch.")
    allow_duplicates: Boolean = _setting(
        False, "Fill a short last batch from the pass's first rows."
    )
    slices: Annotated[Count, Field(le=65536)] | None = _setting(
        None, "Cut each batch into this many slices, for the same bits on any number of ranks."
    )

    epochs: Natural = _free(
        DEFAULT_EPOCHS, "Stop after this many epochs. Raise it to extend a run.", "Stopping"
    )
    epoch_steps: Count | None = _setting(
        None, "An epoch is this many steps. Unset, it is one pass over the data."
    )
    rel_loss_tol: Number = _setting(0.0, "Stop when the loss falls to this share of epoch 1's.")
    patience: Count | None = _setting(
        None, "Stop after this many epochs without a better monitor, and keep the best weights."
    )
    monitor: Annotated[Text, AfterValidator(full_key)] | None = _setting(
        None, "The number that patience and plateau follow. Unset, valid_loss or else train_loss."
    )
    monitor_mode: Annotated[str, one_of("min", "max")] | None = _setting(
        None, "min or max: which way monitor improves. Built-in metrics know theirs."
    )
    keep_best: Annotated[str, one_of("memory", "disk")] = _free(
        "memory", "Where patience keeps the best weights: memory or disk."
    )
    max_n: Count | None = _setting(
        None, "Report the training loss from a pass over this many first rows after each epoch."
    )

    out: Text | None = _free(
        None, "The run folder. Optional only in Python.", "Saving and requeueing"
    )
    checkpoint_every: StepsOrTime = _free("10m", "A number of steps, or a time.")
    keep_checkpoints: Count = _free(3, "How many of the newest checkpoints stay.")
    max_time: Duration | None = _free(None, "Save and stop after this time, and requeue the job.")
    max_requeues: Natural = _free(10, "How often a job may requeue itself.")
    stall_timeout: Duration = _free(
        "30m", "Requeue or end the job when a rank is silent this long."
    )

    print_loss: Boolean = _free(True, "Print epoch lines.", "Watching a run")
    print_epoch_loss: Natural = _free(1, "Print epoch 1 and every k-th.")
    show_progress: Boolean = _free(False, "A bar on a terminal, and the time left in a log file.")
    cb_freq: Count = _free(1, "Updates between step callbacks.")
    tensorboard: Boolean = _free(False, "Write TensorBoard events into the run folder.")
    report: Boolean = _free(True, "Write report.html at the end.")

    backend: Annotated[str, one_of("auto", "horovod", "mpi", "torch")] = _free(
        "auto",
        "horovod, mpi or torch. auto prefers horovod, and on GPUs one that reaches them directly.",
        "Ranks and devices",
    )
    ranks: Annotated[Count, Field(lt=2**31)] | None = _free(
        None, "Start this many local ranks when there is no launcher."
    )
    parallel_processes: Count | None = _free(None, "A cap on the ranks that take rows.")
    threads: Annotated[Count, Field(le=4096)] | None = _free(
        None, "Threads on each rank. Unset, its share of the cores."
    )
    device: DeviceName = _free(
        "auto", "A device of torch, such as cpu, cuda, cuda:1 or xpu. auto takes a GPU if it can."
    )

    memory_budget: Size = _setting(
        "256MiB", "The reader's buffers on each rank.", "Speed and memory"
    )
    lanes: Count | None = _setting(None, "How many distant places a streamed batch mixes.")
    workers: Natural = _free(0, "Readers on each rank that work ahead of the model.")
    precision: Annotated[str, one_of("tf32", "bfloat16", "float16")] | None = _setting(
        None, "tf32 for a GPU's products, or mixed precision: bfloat16 or float16."
    )
    compile: GraphsOrBool = _free(
        False, "true: torch.compile the model with its scaling and loss. graphs: CUDA graphs too."
    )
    shard_optimizer: AutoOrBool = _free(
        "auto", "auto, true or false: each rank updates, and keeps the state of, its share."
    )
    shard_model: Texts = _free(
        [], "Parts of the model, by name, pattern or class: each rank holds only its share of them."
    )
    compression: Annotated[str, one_of("float16", "bfloat16")] | None = _free(
        None, "Send gradients as float16 or bfloat16. The result then depends on the ranks."
    )
    bucket_size: Size | None = _free(
        None, "Send gradients during the backward pass, so much at a time. Unset, where it pays."
    )


def _extra(name: str, key: str) -> object:
    extra = Settings.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return extra[key]


def is_free(name: str) -> bool:
    """Return whether the setting may change when a run resumes."""
    return bool(_extra(name, "free"))


def is_set(settings: Settings, name: str) -> bool:
    """Return whether the setting differs from its default."""
    return getattr(settings, name) != Settings.model_fields[name].default


def sections() -> dict[str, list[str]]:
    """Return the settings' names under their headings."""
    found: dict[str, list[str]] = {}
    for name in Settings.model_fields:
        if heading := _extra(name, "section"):
            names = found[str(heading)] = []
        names.append(name)
    return found
