"""Keeps a lone image away from oneDNN's slowest convolution.

For a batch of one, TensorFlow 2.22 leaves the weights in a layout for which oneDNN has no fast code on processors
without AVX-512. ResNet-18 then takes 21 s for one image, and 0.2 s for eight.
"""

import numpy as np


def never_alone(batch: np.ndarray) -> np.ndarray:
    """A batch of one, with its image twice. Take only as many answers as there were images."""
    return batch.repeat(2, axis=0) if len(batch) == 1 else batch
