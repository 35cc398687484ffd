"""Ready-made models, each with a default search space. Importing them loads no TensorFlow."""

from sparkml.models.cnn import estimator_cnn, keras_cnn

__all__ = ["estimator_cnn", "keras_cnn"]
