"""A Keras 3 classifier, with its progress bar."""

import keras
import numpy as np

layers = keras.layers
model = keras.Sequential(
    [keras.Input((64, 64, 3)), layers.Conv2D(64, 3, activation="relu"), layers.Flatten(), layers.Dense(10)]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(np.zeros((1024, 64, 64, 3), "float32"), np.zeros(1024, "int32"), 64, epochs=3, validation_split=0.25)
