train: data.h5
valid_fraction: 0.2
hidden: [3]
batch_size: 8
epochs: 4
threads: 1
keep_checkpoints: 1
out: out
sweep:
  lr: [0.05, 0.00001]
prune: {min_epochs: 3, factor: 3}
