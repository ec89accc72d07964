# Conversations, from data.path, in the tokenizer's own template. Only the answers count in the loss.
#   launch model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct data=chat data.path=chats.jsonl adapter=lora
_target_: tightfit.engine.data.chat.load
path: null          # a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub
val_path: null      # the same, to validate on
val_fraction: null  # or the share of rows to hold out; null is the data's own validation split, else 5%
pack: false         # true fills each row with several conversations, none attending to another
template: null      # for a tokenizer without one: plain, or a Jinja file
label: label        # a column whose false marks an answer as bad, so that its row is left out; null trains on all
add_tokens: null    # texts that each become one new token, as in ['<tool>','</tool>']
subset: null        # of a data set on the hub: its configuration
split: null         # the split to train on; null is train
encoding: null      # of text files; null detects it
length: ${oc.select:model.context,null}      # tokens per row, at most; null is 512
tokenizer: ${oc.select:model.tokenizer,null}  # a Hugging Face name or folder
task: ${oc.select:model.task,null}
