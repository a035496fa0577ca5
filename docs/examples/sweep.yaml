# 16 trials on the power plant data: 8 Sobol samples, each with both shapes of network.
#   hpctrain pack docs/examples/power-plant/data.csv --out runs/plant --targets PE
#   hpctrain sweep run docs/examples/sweep.yaml       # or on a cluster: sweep submit
#   hpctrain report runs/plant-sweep
train: runs/plant
valid_fraction: 0.1
epochs: 5
threads: 1
print_loss: false
out: runs/plant-sweep

sweep:
  hidden: [[32], [64, 64]]
  lr: {log: [0.0003, 0.03]}
  batch_size: {log_integer: [64, 512]}
  activation: {choice: [relu, tanh]}
samples: 8
sampler: sobol

slurm:
  ntasks: 2
  time: "00:10:00"
  trials_per_task: 4
  max_running: 2
