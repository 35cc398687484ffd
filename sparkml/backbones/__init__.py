"""Pretrained backbones: fetching and pinning them, building them in Keras, and caching their features.

Only `network`, `resnet`, `transformer` and `batches` load TensorFlow when they are imported.
"""
