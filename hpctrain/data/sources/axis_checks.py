"""Checks the axes that were named for rows and trajectories against what the file says."""

from collections.abc import Sequence

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.columns import Column


def require_rows_in_time(field: Field, column: Column) -> None:
    """Refuse windows along an axis that is not time. The message continues "the field PATH "."""
    kinds = [axis.kind for axis in column.axes]
    if (
        field.constant
        or column.row_axis is None
        or not any(kinds)
        or kinds[column.row_axis] == "time"
    ):
        return
    names = ", ".join(axis.name or "?" for axis in column.axes)
    if "time" not in kinds:
        if kinds[column.row_axis] == "space":
            raise InputError(f"has the axes {names}, and none is time. Add it to constants.")
        if kinds[column.row_axis] == "trajectory":
            raise InputError(
                f"has the axes {names}, and none is time. Add it to constants, and set "
                f"trajectory_axis to {column.row_axis}."
            )
        return
    time = kinds.index("time")
    advice = f"row_axis to {time}"
    if "trajectory" in kinds:
        many = kinds.index("trajectory")
        advice = f"trajectory_axis to {many} and row_axis to {time - (many < time)}"
    elif time == 1:
        advice += ", or trajectory_axis to 0 if that axis counts trajectories"
    raise InputError(f"has the axes {names}, so its windows would not run in time. Set {advice}.")


def is_shared(constant: Column, others: Sequence[Column]) -> bool:
    """Whether all trajectories share a constant, which then has no axis for them."""
    axis, shape = constant.trajectory_axis, constant.storage.shape
    varying = [column for column in others if column.row_axis is not None]
    if axis is None or not varying:
        return False
    first = varying[0]
    if constant.axes and constant.axes[axis].name and first.axes:
        return constant.axes[axis].name != first.axes[first.trajectory_axis or 0].name
    if shape[axis] == first.trajectories:
        return False
    return shape[axis] == 1 or any(_is_within(shape, column.row_shape) for column in varying)


def _is_within(sides: Sequence[int], shape: Sequence[int]) -> bool:
    rest = iter(shape)
    return all(side in rest for side in sides)
