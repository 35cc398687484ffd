"""The Trainer for TensorFlow's Estimators."""
