# Takes a folder of class folders to a tuned head on a pretrained backbone.
#   sparkml run conf/flowers.yaml prepare.source=path/to/photos
prepare:
  source: photos
  output: data/flowers
  size: 168
tune:
  trainer: {keras: sparkml.models:keras_finetune}
  output: runs/flowers
  space:
    backbone: hf://facebook/dinov2-small
    lr: {loguniform: [3e-4, 1e-2]}
    dropout: {uniform: [0, 0.5]}
  metric: val_accuracy
  mode: max
  trials: 8
  epochs: 10

evaluate:
  slices: [label]
  output: runs/flowers-evaluation
