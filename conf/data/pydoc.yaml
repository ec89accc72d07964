# Python's own language reference as rows of tokens: real English with no download.
#   launch model=gpt2 data=pydoc
_target_: tightfit.engine.data.text.pydoc
length: ${oc.select:model.context,128}          # tokens per row
task: ${oc.select:model.task,next_token}        # next_token gives pairs; causal_lm and masked_lm give mappings
tokenizer: ${oc.select:model.tokenizer,null}    # a Hugging Face name or folder; null reads bytes
vocabulary: ${oc.select:model.vocabulary,null}  # more kinds of token than this is an error
val_fraction: 0.01                              # the end of the text, held out
