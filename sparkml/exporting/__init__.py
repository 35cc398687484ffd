"""The `export` verb: a saved model as files that run without sparkml.

`export` runs in the caller's process. `conversion`, and all that it imports, runs in a child, which loads TensorFlow.
"""
