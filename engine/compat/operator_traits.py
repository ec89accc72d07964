"""What PyTorch's own operators do that their schemas do not say, by their names without namespace and overload."""

# Their schemas say what they write. Any other operator is an extension's, and may not.
PYTORCH_NAMESPACES = frozenset(
    {"aten", "prim", "prims", "profiler", "inductor", "quantized", "_quantized", "mkl", "mkldnn", "onednn", "tightfit"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_test", "static_runtime"}
)

# They update running statistics. Each maps to where those are among its arguments.
BATCH_NORMS = {"native_batch_norm": (3, 4), "cudnn_batch_norm": (3, 4), "miopen_batch_norm": (3, 4)}
BATCH_NORM_TRAINING = 5
UNDECLARED_WRITES = {
    "batch_norm_update_stats": (1, 2),
    "batch_norm_gather_stats": (3, 4),
    "batch_norm_gather_stats_with_counts": (3, 4),
    "_cudnn_rnn_flatten_weight": (0,),
}
# cuDNN writes to its result unseen, and that outlives the job.
CUDNN_DROPOUT_STATE = "_cudnn_init_dropout_state"
# What ``torch.tensor`` calls on the tensor that it has filled.
FROM_PYTHON_DATA = "lift_fresh"
SPARSE_TO_DENSE = "_to_dense"
# They keep state of their own.
STATEFUL = {"_cudnn_rnn", CUDNN_DROPOUT_STATE, "miopen_rnn"}

# By their full names: views that read no element, and that call no other operators than these.
BARE_VIEWS = frozenset(
    f"aten.{name}" if "." in name else f"aten.{name}.default"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "alias", "detach", "as_strided", "expand", "permute", "t"),
        *("transpose.int", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"),
        *("slice.Tensor", "select.int", "narrow", "split.Tensor", "split_with_sizes", "unbind.int"),
    )
)

# They return the distinct values, each element's index among those, and their counts.
UNIQUES = ("_unique2", "unique_consecutive")
