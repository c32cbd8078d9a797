"""An array's habits, tried on a traced value, are answered with what to write instead."""

import pytest

import typedopt as to
from typedopt.graph import node
from typedopt.graph.tensor import Tensor


@pytest.mark.parametrize("name", ["shape", "ndim", "mean"])
def test_an_arrays_attribute_names_its_replacement(name):
    with pytest.raises(AttributeError, match=rf"no '{name}'.*typedopt\.ops.*step\.by_shape"):
        getattr(Tensor(node.ONE), name)


def test_values_that_were_not_unpacked_are_named():
    value = Tensor(node.ONE)
    with pytest.raises(to.RuleError, match=r"\(lr,\) = step\.values"):
        _ = (value,) * value
