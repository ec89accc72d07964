# LoRA over frozen linear layers that are kept in 4 bits (NF4). Needs the finetune extra.
# Choose this to keep more of a large model on the device; each use of a layer unpacks it first.
#   launch model=hf model.name=NAME data=chat data.path=FILE adapter=qlora
_target_: tightfit.engine.models.adapters.qlora
r: 8           # the rank of each update
alpha: 16      # updates are scaled by alpha / r
dropout: 0.0   # on the updates' input
targets: null  # layer names such as [q_proj,v_proj], or one regular expression; null is every linear layer but the head
optimizer_defaults:
  lr: 5.0e-4   # what a Hugging Face model takes unless you set optimizer.lr
