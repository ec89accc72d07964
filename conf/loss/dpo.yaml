# Direct preference optimization, which data=preference chooses. The reference is the model as it began.
_target_: tightfit.engine.tasks.preference.DPOLoss
beta: 0.1  # higher keeps the model nearer to its reference
optimizer_defaults:
  lr: 1.0e-5  # what a Hugging Face model takes unless you set optimizer.lr; supervised rates undo what it has learnt
