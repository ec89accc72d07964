// Enough of cuDNN for PyTorch's own code to lay out an RNN's weights in one buffer: every layer's matrices, and then
// every layer's biases. The arithmetic is in kernels/recurrent.py.
#include "card.h"

namespace {

// From cudnn.h.
enum Cell { RELU, TANH, LSTM, GRU };
enum Type { FLOAT, DOUBLE, HALF };

struct Shape {
  int rank = 0;
  int sizes[3]{};
};

// As in cuDNN, each direction of a layer counts as a layer.
struct Rnn {
  size_t gates, directions, inputs, hidden, layers, element_bytes;

  size_t inputs_of(size_t layer) const { return layer < directions ? inputs : hidden * directions; }

  // A layer has a matrix for each gate on its input, and then one for each gate on its hidden state.
  size_t matrix_offset(size_t layer, size_t matrix) const {
    size_t elements = 0;
    for (size_t earlier = 0; earlier < layer; earlier++) elements += gates * hidden * (inputs_of(earlier) + hidden);
    for (size_t earlier = 0; earlier < matrix; earlier++) elements += hidden * columns(layer, earlier);
    return elements * element_bytes;
  }

  size_t columns(size_t layer, size_t matrix) const { return matrix < gates ? inputs_of(layer) : hidden; }

  size_t bias_offset(size_t layer, size_t matrix) const {
    return matrix_offset(layers, 0) + (layer * 2 * gates + matrix) * hidden * element_bytes;
  }
};

template <typename Descriptor>
int create(Descriptor** descriptor) {
  *descriptor = new Descriptor;
  return 0;
}

template <typename Descriptor>
int destroy(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

}  // namespace

extern "C" {

int cudnnCreate(char** handle) { return create(handle); }
int cudnnCreateDropoutDescriptor(char** dropout) { return create(dropout); }
int cudnnCreateTensorDescriptor(void** shape) { return create((Shape**)shape); }
int cudnnCreateFilterDescriptor(void** shape) { return create((Shape**)shape); }
int cudnnCreateRNNDescriptor(void** rnn) { return create((Rnn**)rnn); }
int cudnnDestroyDropoutDescriptor(char* dropout) { return destroy(dropout); }
int cudnnDestroyTensorDescriptor(void* shape) { return destroy((Shape*)shape); }
int cudnnDestroyFilterDescriptor(void* shape) { return destroy((Shape*)shape); }
int cudnnDestroyRNNDescriptor(void* rnn) { return destroy((Rnn*)rnn); }

int cudnnDropoutGetStatesSize(void*, size_t* size) {
  *size = 2 * MIB;
  return 0;
}

int cudnnSetRNNDescriptor_v8(void* descriptor, int /*algorithm*/, int cell, int /*bias_mode*/, int is_bidirectional,
                             int /*input_mode*/, int type, int /*precision*/, int /*math*/, int inputs, int hidden,
                             int /*projection*/, int layers) {
  Rnn& rnn = *(Rnn*)descriptor;
  rnn.gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
  rnn.directions = is_bidirectional ? 2 : 1;
  rnn.inputs = inputs;
  rnn.hidden = hidden;
  rnn.layers = layers * rnn.directions;
  rnn.element_bytes = type == FLOAT ? 4 : type == DOUBLE ? 8 : 2;
  return 0;
}

int cudnnGetRNNWeightSpaceSize(void*, void* descriptor, size_t* size) {
  const Rnn& rnn = *(Rnn*)descriptor;
  *size = rnn.bias_offset(rnn.layers, 0);
  return 0;
}

int cudnnGetRNNWeightParams(void*, void* descriptor, int layer, size_t, char* buffer, int matrix, void* matrix_shape,
                            void** matrix_start, void* bias_shape, void** bias_start) {
  const Rnn& rnn = *(Rnn*)descriptor;
  if (matrix_shape) *(Shape*)matrix_shape = {3, {1, int(rnn.hidden), int(rnn.columns(layer, matrix))}};
  if (bias_shape) *(Shape*)bias_shape = {3, {1, int(rnn.hidden), 1}};
  if (matrix_start) *matrix_start = buffer + rnn.matrix_offset(layer, matrix);
  if (bias_start) *bias_start = buffer + rnn.bias_offset(layer, matrix);
  return 0;
}

int cudnnGetTensorNdDescriptor(void* descriptor, int, int* type, int* rank, int* sizes, int* strides) {
  const Shape& shape = *(Shape*)descriptor;
  *type = FLOAT;
  *rank = shape.rank;
  for (int axis = 0; axis < shape.rank; axis++) {
    sizes[axis] = shape.sizes[axis];
    strides[axis] = 1;  // PyTorch reads only the sizes.
  }
  return 0;
}

}  // extern "C"

SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)
