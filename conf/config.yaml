# Every key with its default. Change one on the command line or in a job file:
#   launch strategy=offload slices=2 optimizer.lr=1e-4
defaults:
  - _self_
  - strategy: auto
  - optimizer: adamw
  - scheduler: constant
  - loss: cross_entropy
  - adapter: none
  - data: pydoc
  - model: small_gpt  # last, so that a model can name its own data, loss and batch size

# Memory
budget: auto        # a size (2GiB), a share of plain training's tensors (50%), or what is free now
slices: null        # offload: how many slices to cut; null is 3
stages: null        # gpipe: how many processes; null is the GPU count, or 2 without a GPU
host_budget: null   # with a GPU, the RAM that offloading may take before it uses the disk
spill_dir: null     # where the disk tier lives; null is your cache folder
spill_cache: true   # false bypasses the page cache
hardware:           # figures of another machine to plan for; null measures this one
  upload_gbps: null
  download_gbps: null
  tflops: null
  memory_gbps: null

# Training
batch_size: 8       # samples per batch on each data-parallel process
microbatches: 1     # pieces that a batch is split into
accumulate: 1       # batches per optimizer step
steps: null         # optimizer steps; wins over epochs; 100 when both are null
epochs: null
invariant_steps: null  # AdaScale: stop at this many scale-invariant steps
clip_norm: null     # global gradient norm
precision: fp32     # fp32, bf16 or fp16
seed: 0
shuffle: true
param_groups: []    # optimizer options by parameter name: [{match: '*norm*', weight_decay: 0}]

# Validation
metrics: []         # names such as [accuracy,f1], or torchmetrics classes by _target_; each gives val_NAME
eval_every: null    # steps between validations
keep_best: null     # the figure, such as val_loss, whose best weights are kept in best/
patience: null      # validations without a new best before the run stops

# Where it runs
device: auto        # auto, cpu, cuda or cuda:N
threads: null       # per process; null leaves it to PyTorch
workers: 0          # data loader processes
nproc: 1            # data-parallel processes
shard: false        # divide gradients and optimizer state among them

# Checkpoints and logs
save_every: null    # steps between checkpoints
resume: null        # a run or sweep folder to continue; auto continues the job in hydra.run.dir, or starts it
logger: none        # none, tensorboard, wandb or mlflow
tensorboard: false  # true is logger=tensorboard
timeout: null       # stop a job after this long: 90s, 10m, 2h

# Gates: a job that misses one exits with 4
expect:
  peak: null          # at most this size
  loss: null          # at most this
  val_loss: null      # at most this
  val_accuracy: null  # at least this: 0.88 or 88%; val_NAME gates any other of `metrics`
  slowdown: null      # at most this multiple of plain training's step time

# Sweeps
fail_fast: false    # stop at the first job that fails
baseline: true      # also measure plain training to compare with, in bench and in a sweep over memory keys
objective: []       # with hydra/sweeper=optuna, the figures to improve; none is val_loss, or else loss

# launch bench
dry_run: 2          # repetitions discarded
n_reps: 5           # repetitions measured
n_inputs: 1         # different batches measured
optimizer_step: false  # time the optimizer step too

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-sweep
