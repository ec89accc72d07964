# @package _global_
# Any Hugging Face model, by model.name: a hub name or a folder. Needs the hf extra.
# Tasks: causal_lm (text or chat data), masked_lm (text), sequence_classification (table), image_classification
# (imagefolder); with your own data also seq2seq_lm, token_classification and question_answering.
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
  task: ${oc.select:data.model_defaults.task,causal_lm}
  context: ${oc.select:data.model_defaults.context,128}  # tokens per row; text, chat and table data follow it

batch_size: 2
optimizer:
  lr: ${oc.select:adapter.optimizer_defaults.lr,5.0e-5}
