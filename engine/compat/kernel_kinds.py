"""PyTorch's operators by what their kernels take in memory and time, named without namespace and overload."""

# These copy their inputs and outputs to and from a layout or a precision of their own, or work in several passes.
COPYING = (
    *("mkldnn_rnn", "_cudnn_rnn", "_scaled_dot_product", "_native_multi_head", "_transformer", "_safe_softmax"),
    *("upsample", "_upsample", "linalg_", "_linalg_", "_fft", "sort", "topk", "_cdist", "_ctc", "logsumexp"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"),
)
SORTING = ("unique", "_unique", "median", "nanmedian", "kthvalue", "mode", "isin")
MASKED = ("index", "_index_put", "masked_select")
WIDENING = {"sum", "cumsum", "prod", "mean"}  # They copy booleans and small integers to 64 bits.
MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
# Their kernels step through any strides, so they copy no input.
STRIDED = {"clone", "copy_", "_to_copy", "cat", "sum", "mean", "fill_", "zero_"}
SCATTERS = ("scatter", "gather")  # They read their index in place, however far it is expanded.
SOFTMAX_GRADIENT = "_softmax_backward_data"
ATTENTION = "_scaled_dot_product"  # how the name of each fused attention begins
GROUPED_MATMUL = "_grouped_mm"
