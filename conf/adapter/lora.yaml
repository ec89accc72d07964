# Freeze the model and train low-rank updates of its linear layers. Needs the finetune extra.
# Choose this when the optimizer's state is what overflows, or for a small result to share.
#   launch model=hf model.name=NAME data=chat data.path=FILE adapter=lora
_target_: tightfit.engine.models.adapters.lora
r: 8           # the rank of each update
alpha: 16      # updates are scaled by alpha / r
dropout: 0.0   # on the updates' input
targets: null  # layer names such as [q_proj,v_proj], or one regular expression; null is every linear layer but the head
optimizer_defaults:
  lr: 5.0e-4   # what a Hugging Face model takes unless you set optimizer.lr
