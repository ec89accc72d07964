# Texts with a label each, from data.path: a class or, by model.task, a number, tags or another text.
#   launch model=hf model.name=distilbert/distilbert-base-uncased data=table data.path=reviews.csv
_target_: tightfit.engine.data.table.load
path: null          # a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub
text: text          # the column of texts
label: label        # the column of labels
labels: null        # the classes in the order of the model's outputs, or of the file's numbers; null finds and sorts them
decimal: null       # comma or point, for scores such as 1,234; null goes by the column's other numbers
val_path: null      # like path, to validate on
val_fraction: null  # or the share of rows to hold out; null is the data's own validation split, else 5%
add_tokens: null    # texts that each become one new token, as in ['<tool>','</tool>']
subset: null        # of a data set on the hub: its configuration
split: null         # the split to train on; null is train
encoding: null      # of text files; null detects it
length: ${oc.select:model.context,null}      # tokens per row, at most; null is 128, or 512 for seq2seq_lm
tokenizer: ${oc.select:model.tokenizer,null}  # a Hugging Face name or folder
task: ${oc.select:model.task,null}
