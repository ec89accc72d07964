# Teach an encoder-decoder model to sum a text up in a headline, scored by ROUGE. Needs the finetune extra.
#   launch examples/summaries.yaml data.path=YOUR_FILE data.text=COLUMN data.label=COLUMN
# The rows of notices.csv were made up and summarized by a language model.
model: hf
model.name: google/flan-t5-small
model.task: seq2seq_lm
data: table
data.path: examples/notices.csv
data.text: notice
data.label: headline
data.val_fraction: 0.2
adapter: lora

batch_size: 4
epochs: 4
optimizer.lr: 1.0e-3
metrics: [rouge]
keep_best: val_rouge
