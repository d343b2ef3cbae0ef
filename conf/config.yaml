# Every setting and its default. harness/config/schema.py and groups.py give the types, ranges and classes.
defaults:
  - _self_
  - model: mlp
  - data: synthetic
  - task: auto
  - optimizer: sgd
  - scheduler: constant
  - experiment: mlp
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: run               # runs go to <run.root>/<name>/
seed: 0
device: auto            # auto, cpu, cuda[:N], xpu[:N], mps
precision: fp32         # fp32, bf16, fp16, or auto: the device's fastest
ipex: false             # apply Intel's ipex.optimize
strategy: single        # under torchrun: ddp or fsdp

resume: false           # false, true, auto, or a run's folder
code: current           # or recorded: resume with the source that the run last ran; not remembered
fork: null              # start from this checkpoint's whole state
fork_step: null         # with fork=RUN: branch off at this step, kept or not
init_from: null         # start from this checkpoint's weights
init_skip: []           # layers that init_from leaves alone, such as [fc]

trainer:
  epochs: 10
  max_steps: null       # wins over epochs
  stop_at: null         # pause at this step; not remembered
  max_time: null        # pause before this much has passed, such as 3600 or 1h30m; not remembered
  freeze: []            # layers that are not trained, by name or wildcard
  train_only: []        # the only layers that are
  clip_norm: null       # the largest gradient norm
  ema: null             # decay of a moving average of the weights, such as 0.999
  eval_modules: keep    # modules that arrive in eval mode: keep them so, or train
  virtual_ranks: null   # compute what this many ranks would, on any number of real ones
  meta_init: false      # build the model without weights, and make them a module at a time
  activation_checkpointing: []  # blocks that backward runs again, to save memory, by name or wildcard
  micro_batches: 1      # split each batch to save memory
  threads: null         # CPU threads; null is the run's earlier count, or PyTorch's choice
  channels_last: true   # for models with 2-D convolutions
  compile: false        # torch.compile
  cuda_graph: false     # replay the forward and backward passes as a CUDA graph; changes no bit
  deterministic: true   # false may be faster on a GPU, and gives up equal bits
  profile: false        # write a torch.profiler trace of a few steps; not remembered

checkpoint:
  every_steps: null
  every_seconds: 120    # the longest gap; it is shorter in a young run, and after crashes
  keep_last: 3
  keep_every: null      # also write and keep each multiple of this step
  keep_best: 1          # also keep the best by eval.monitor
  overlap: 1            # steps that are run past a clean stop, for the resume to repeat; 0 turns it off

eval:
  every_steps: null     # null is after each epoch
  monitor: null         # null is val/accuracy if there is one, or val/loss
  mode: null            # min or max; null goes by the metric's name
  test: true            # evaluate on the test split too; it never picks a checkpoint
  patience: null        # finish after this many evaluations without a new best
  metrics: null         # by name: the _target_ and arguments of an object such as torchmetrics'
  samples: true         # log the pictures or text of a task that draws samples

log:
  progress: true
  tensorboard: true
  mlflow: null          # a tracking URI, such as http://localhost:5000 or sqlite:///mlflow.db
  wandb: null           # a project, or TEAM/PROJECT

recovery:
  enabled: true             # false trains in this process, for debuggers
  max_restarts: 5           # in a row, without a new checkpoint
  hang_seconds: 600
  max_micro_batches: null   # out of memory: double trainer.micro_batches up to this
  fallback_device: null     # where to go on when memory still runs out, or the device keeps getting lost

run:
  root: runs
  dir: null             # use exactly this folder
  mirror: null          # a copy that outlives the machine: s3://, gs://, az:// or file://
  sweep: null           # filled in by a sweep: the values that this job was given
  data_version: 3       # lower in older runs, which keep their rules for reading, splitting and ordering data

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
  sweep:
    dir: ${run.root}/.sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
