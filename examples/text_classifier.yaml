# Classify the texts of a CSV file, and keep the weights with the best F1. Needs the finetune extra.
#   launch examples/text_classifier.yaml data.path=YOUR_FILE data.text=COLUMN data.label=COLUMN
# The rows of tickets.csv were written and labelled by a language model.
model: hf
model.name: distilbert/distilbert-base-uncased
data: table
data.path: examples/tickets.csv
data.text: message
data.label: team
data.val_fraction: 0.2

batch_size: 8
epochs: 10
metrics: [accuracy, f1]
eval_every: 10
keep_best: val_f1
patience: 3
