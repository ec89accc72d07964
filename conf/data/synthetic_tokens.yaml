# Rows of random tokens.
#   launch model=lm steps=5
_target_: tightfit.engine.data.synthetic.tokens
vocabulary: ${oc.select:model.vocabulary,256}
length: ${oc.select:model.context,128}
task: ${oc.select:model.task,next_token}  # next_token gives pairs; causal_lm and masked_lm give mappings
samples: 64000
val_samples: 16
