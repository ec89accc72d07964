# Your own text, from data.path, as rows of tokens.
#   launch model=gpt2 data=text data.path=book.txt
_target_: tightfit.engine.data.text.files
path: null          # a text file, a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub
pattern: null       # which files of a folder, as in "*.py"; null is its text files and tables
text: text          # the column of a table; null reads every file as plain text
val_path: null      # like path, to validate on
val_fraction: null  # or the share at the text's end to hold out; null is the data's own validation split, else 1%
add_tokens: null    # texts that each become one new token, as in ['<tool>','</tool>']
subset: null        # of a data set on the hub: its configuration
split: null         # the split to train on; null is train
encoding: null      # null detects it
length: ${oc.select:model.context,128}          # tokens per row
task: ${oc.select:model.task,next_token}        # next_token gives pairs; causal_lm and masked_lm give mappings
tokenizer: ${oc.select:model.tokenizer,null}    # a Hugging Face name or folder; null reads bytes
vocabulary: ${oc.select:model.vocabulary,null}  # more kinds of token than this is an error
