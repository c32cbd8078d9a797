"""Train a Keras model on the digits with a stack of wrappers, then save it and go on.

Set KERAS_BACKEND to jax, tensorflow or torch to choose the back end.
"""

import tempfile
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import typedopt as to
from typedopt.adapters.keras import KerasOptimizer, UseEvalParams


def main() -> None:
    """Print the test accuracy of the last weights and of their average."""
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images.astype("float32") / 16, labels, random_state=0)

    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    )
    adamw = to.AdamW(lr=0.02, exclude_from_weight_decay=["bias"])
    stack = to.MovingAverage(to.ClipByGlobalNorm(adamw, 1.0), 0.95)
    model.compile(KerasOptimizer(stack), "sparse_categorical_crossentropy", metrics=["accuracy"])

    callbacks = [UseEvalParams(), keras.callbacks.ReduceLROnPlateau(patience=1)]
    model.fit(x, y, epochs=3, validation_split=0.1, callbacks=callbacks, verbose=2)

    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "digits.keras"))
        model = keras.saving.load_model(path)
    model.fit(x, y, initial_epoch=3, epochs=5, validation_split=0.1, callbacks=callbacks, verbose=2)

    print(f"last weights: test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")
    with model.optimizer.eval_params():
        print(f"their average: test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")


if __name__ == "__main__":
    main()
