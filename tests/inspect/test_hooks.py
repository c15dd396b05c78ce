"""What `keras_compat.hooks` relies on in Keras."""

import threading

import keras
import pytest

from keras_pe.keras_compat.hooks import intercepting, reading_last
from tests.helpers import close, normal

X = normal(2, 3)


def two_branches():
    left, right = keras.Input((3,)), keras.Input((3,))
    a, b, c, d = (keras.layers.Dense(3, name=name) for name in "abcd")
    return keras.Model([left, right], b(a(left)) + d(c(right)), name="model")


def noting(names):
    def around(operation, call):
        names.append(operation.name if isinstance(operation, keras.Layer) else "operation")
        return call()

    return around


def test_this_threads_calls_of_layers_and_operations_are_seen():
    model, names = two_branches(), []
    expected = model([X, X])
    with intercepting(model, noting(names)):
        close(model([X, X]), expected)
        thread = threading.Thread(target=model, args=([X, X],))
        thread.start()
        thread.join()
    model([X, X])
    assert sorted(names) == ["a", "b", "c", "d", "model", "operation"]


def test_the_classes_return_after_nested_use_and_an_error():
    model = two_branches()
    classes = [type(x) for x in (model, *model.operations)]
    with pytest.raises(KeyError), intercepting(model, noting([])), intercepting(model, noting([])):
        raise KeyError
    assert [type(x) for x in (model, *model.operations)] == classes


@pytest.mark.parametrize("late, order", [(0, "cdab"), (1, "abcd")])
def test_one_branch_runs_before_the_other(late, order):
    model, names = two_branches(), []
    expected = model([X, -X])
    with intercepting(model, noting(names)):
        with reading_last(model, model.inputs[late]):
            close(model([X, -X]), expected)
        model([X, -X])
    assert "".join(names[1:5]) == order and set(names[7:9]) == {"a", "c"}
