"""The parts of ``torch.save`` and ``torch.multiprocessing`` that read tensors' memory."""

# Functions of torch.serialization, for the zip format and the older one.
SAVERS = ("_save", "_legacy_save")
# The method of a storage with which the older format writes it.
STORAGE_WRITER = "_write_file"
# The methods that move a storage into memory that other processes share.
STORAGE_SHARERS = ("_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_")
