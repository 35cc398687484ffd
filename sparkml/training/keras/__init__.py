"""The Trainer for Keras models."""
