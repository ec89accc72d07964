# @package _global_
# Any Hugging Face model, by model.name: a hub name or a folder. Needs the hf extra.
# Tasks: causal_lm (text, chat or preference data), masked_lm (text), image_classification (imagefolder); for a table
# sequence_classification, regression, multi_label, token_classification or seq2seq_lm; question_answering (your own).
#   launch model=hf model.name=distilbert/distilgpt2
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.hf.load
  name: null           # a name on the hub, or a folder
  pretrained: true     # false keeps the architecture and draws new weights
  dtype: float32       # of the weights: float32, bfloat16, float16, or auto for the checkpoint's
  config: {}           # laid over the model's own: +model.config.KEY=VALUE
  tokenizer: ${.name}  # what text is encoded with
  task: null           # which head it gets; null is the data's task
  context: null        # tokens per row, which the data follows; null is the task's usual number

batch_size: 2
optimizer:
  lr: ${oc.select:loss.optimizer_defaults.lr,${oc.select:adapter.optimizer_defaults.lr,5.0e-5}}
