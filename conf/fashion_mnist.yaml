# Searches the built-in Estimator CNN on Fashion-MNIST, by Zalando Research.
#   apt-get install dataset-fashion-mnist
#   spark-submit jobs/tune_job.py conf/fashion_mnist.yaml
prepare:
  source: /usr/share/datasets/fashion-mnist
  output: data/fashion_mnist
tune:
  trainer: {estimator: sparkml.models:estimator_cnn}
  output: runs/fashion_mnist
  space:
    lr: {loguniform: [3e-4, 5e-3]}
    width: [16, 32]
    dropout: {uniform: [0.1, 0.5]}
    batch_size: [64, 128]
  metric: val_accuracy
  mode: max
  trials: 8
  epochs: 5
