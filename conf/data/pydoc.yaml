# Python's own language reference as rows of tokens: real English with no download.
#   launch model=gpt2 data=pydoc data.length=512
_target_: tightfit.engine.data.text.pydoc
length: ${oc.select:model.context,64}         # tokens per row
task: ${oc.select:model.task,next_token}      # next_token gives pairs; causal_lm and masked_lm give mappings
tokenizer: ${oc.select:model.tokenizer,null}  # a Hugging Face name or folder; null reads bytes
val_fraction: 0.01                            # the end of the text, held out
