# Takes a folder of class folders to a tuned Keras model, over the built-in CNN's default space.
#   sparkml run conf/flowers.yaml prepare.source=path/to/photos
prepare:
  source: photos
  output: data/flowers
  size: 64
tune:
  trainer: {keras: sparkml.models:keras_cnn}
  output: runs/flowers
  metric: val_accuracy
  mode: max
  trials: 10
  epochs: 12

evaluate:
  slices: [label]
  output: runs/flowers-evaluation
