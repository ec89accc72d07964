# @package _global_
# Prompts with a chosen and a rejected answer, from data.path, for DPO.
#   launch model=hf model.name=RUN/weights data=preference data.path=prefs.jsonl adapter=lora
defaults:
  - override /loss: dpo
  - _self_

data:
  _target_: tightfit.engine.data.preference.load
  path: null          # a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub
  val_path: null      # the same, to validate on
  val_fraction: null  # or the share of rows to hold out; null is the data's own validation split, else 5%
  template: null      # for a tokenizer without one: plain, or a Jinja file
  add_tokens: null    # texts that each become one new token, as in ['<tool>','</tool>']
  subset: null        # of a data set on the hub: its configuration
  split: null         # the split to train on; null is train
  encoding: null      # of text files; null detects it
  length: ${oc.select:model.context,null}      # tokens of a prompt and one answer, at most; null is 512
  tokenizer: ${oc.select:model.tokenizer,null}  # a Hugging Face name or folder
  task: ${oc.select:model.task,null}
