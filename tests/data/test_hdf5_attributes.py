"""The short way to a dataset's attributes gives what h5py gives."""

import h5py
import numpy as np
from numpy.testing import assert_array_equal

from hpctrain.data.sources.hdf5.attributes import attribute_names, read_attribute


def test_attributes_are_read_as_by_h5py(tmp_path):
    values = [1, np.array([1.5, 2], ">f4"), np.bytes_("K"), "°C", True, [], h5py.Empty("f4")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=[1])
        dataset.attrs.update({f"é{number}": value for number, value in enumerate(values)})
        assert attribute_names(dataset.id) == set(dataset.attrs)
        for name, expected in dataset.attrs.items():
            found = read_attribute(dataset.id, name)
            assert type(found) is type(expected)
            assert_array_equal(found, expected, strict=True)
