"""Field, which says what to read from the files and how, and the names of fields in a batch."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

from hpctrain.base.errors import InputError

LENGTHS, ROWS = "lengths", "rows"


@dataclass(frozen=True)
class Field:
    """A field with options. A plain string is a Field with the defaults.

    Attributes:
        path: A dataset, or `path:member` of a compound type. `*` matches within one name. It may
            end in a slice, as in `z[:, 2]`, and a constant's may start with `FILE::`.
        row_axis: The axis that counts rows, not counting `trajectory_axis`.
        trajectory_axis: An axis that counts trajectories, when one dataset holds several.
        steps: Make each row a window over time, and give these of its steps: `range(k)` for
            the first k, `range(k, k + m)` for the m that follow.
        constant: The dataset has no row axis: repeat it for each row of its file, group or
            trajectory.
        pad: Pad rows to the longest, or to this length, even where files disagree.
        lengths: Rows lie end to end in the dataset, and this other dataset holds their lengths.
        concatenate: In a batch, rows lie end to end, unpadded. `NAME:lengths` then holds their
            lengths, and `NAME:rows` each element's row in the batch.
        decode: Apply netCDF's packing, give its fill values as NaN, and heed coordinates.
        optional: Files that lack it give NaN, or empty text. At least one file must have it.
    """

    path: str
    _: KW_ONLY
    row_axis: int = 0
    trajectory_axis: int | None = None
    steps: range | None = None
    constant: bool = False
    pad: bool | int = False
    lengths: str | None = None
    concatenate: bool = False
    decode: bool = True
    optional: bool = False

    def __post_init__(self) -> None:
        if not self.path.strip("/"):
            raise InputError(f"{self.path!r} is not a field. Give a dataset's path, such as 'x'.")
        steps = self.steps
        if self.concatenate and self.pad:
            raise InputError(f"The field {self.path!r} can be padded or concatenated, not both.")
        if steps is not None and not (
            isinstance(steps, range) and steps and steps.start >= 0 and steps.step > 0
        ):
            raise InputError(
                f"The steps of {self.path!r} must be a rising range, such as range(4), "
                f"not {steps!r}."
            )


Fields = str | Field | Iterable[str | Field] | Mapping[str, str | Field]


def named_fields(fields: Fields) -> dict[str, Field]:
    """Return each field under its name in a batch: its path, unless a mapping renames it."""
    if isinstance(fields, str | Field):
        fields = [fields]
    if isinstance(fields, Mapping):
        named = {name: _as_field(field) for name, field in fields.items()}
    else:
        named = {}
        for field in map(_as_field, fields):
            if named.setdefault(field.path, field) != field:
                raise InputError(
                    f"The field {field.path!r} is given twice with different options. "
                    "Name each in a dict: fields={'now': ..., 'next': ...}."
                )
    if all(field.constant for field in named.values()):
        raise InputError("Give at least one field that has rows.")
    if any(f.concatenate for f in named.values()) and any(f.steps for f in named.values()):
        raise InputError(
            "Windows need steps of one shape. Pad the fields, in place of concatenate."
        )
    return named


def lengths_name(name: str) -> str:
    """Return the name of the array that holds a padded field's true lengths."""
    return f"{name}:{LENGTHS}"


def rows_name(name: str) -> str:
    """Return the name of the array that holds the row of each element of a concatenated field."""
    return f"{name}:{ROWS}"


def companions(names: Iterable[str]) -> dict[str, str]:
    """Return the names of the arrays that come with concatenated fields, each with its field."""
    return {named(name): name for name in names for named in (lengths_name, rows_name)}


def _as_field(field: str | Field) -> Field:
    return field if isinstance(field, Field) else Field(field)
