# Your own text, from data.path, as rows of tokens.
#   launch model=gpt2 data=text data.path=book.txt
_target_: tightfit.engine.data.text.files
path: null                                      # a file, or a folder to search
pattern: "*.txt"                                # which files of a folder
length: ${oc.select:model.context,128}          # tokens per row
task: ${oc.select:model.task,next_token}        # next_token gives pairs; causal_lm and masked_lm give mappings
tokenizer: ${oc.select:model.tokenizer,null}    # a Hugging Face name or folder; null reads bytes
vocabulary: ${oc.select:model.vocabulary,null}  # more kinds of token than this is an error
val_fraction: 0.01                              # the end of the text, held out
