"""Everything that relies on Keras behaviour which is not public API.

Each function has a test in `tests/test_keras_compat.py`, run on the oldest and the newest Keras.
"""
