"""The parts of ``torch.save`` that read tensors' memory."""

# Functions of torch.serialization, for the zip format and the older one.
SAVERS = ("_save", "_legacy_save")
# The method of a storage with which the older format writes it.
STORAGE_WRITER = "_write_file"
