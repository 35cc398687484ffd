"""What runs inside a trial's process. TensorFlow is imported there and nowhere else."""
