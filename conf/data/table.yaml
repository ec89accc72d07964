# Texts with a class each, from data.path. Classes may be words or numbers.
#   launch model=hf model.name=distilbert/distilbert-base-uncased data=table data.path=reviews.csv
_target_: tightfit.engine.data.table.load
path: null          # a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub
text: text          # the column of texts
label: label        # the column of classes
labels: null        # the classes in the order of the model's outputs; null finds and sorts them
val_path: null      # like path, to validate on
val_fraction: null  # or the share of rows to hold out; null is the data's own validation split, else 5%
subset: null        # of a data set on the hub: its configuration
split: null         # the split to train on; null is train
encoding: null      # of text files; null detects it
length: ${oc.select:model.context,null}      # tokens per row, at most
tokenizer: ${oc.select:model.tokenizer,null}  # a Hugging Face name or folder
task: ${oc.select:model.task,null}
model_defaults:     # what model=hf takes unless you set these keys of it
  task: sequence_classification
  context: 128
