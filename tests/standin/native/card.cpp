// The card's identity, and the entry points that only have to answer.
#include "card.h"

#include <driver_types.h>
#include <execinfo.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

Counts standin_counts;
bool has_context = false;

std::unique_lock<std::recursive_mutex> lock_card() {
  // Never destroyed, like all state here: PyTorch still calls the runtime while the process exits.
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

double knob(const char* name, double otherwise) {
  const char* value = getenv(name);
  return value ? atof(value) : otherwise;
}

bool knob_is(const char* name, const std::string& value) { return getenv(name) && value == getenv(name); }

size_t free_bytes() {
  size_t used = process_bytes() + others_bytes();
  return used < card_bytes() ? card_bytes() - used : 0;
}

std::string shared_folder() { return getenv("STANDIN_FOLDER") ? getenv("STANDIN_FOLDER") : ""; }

void report_fault(const std::string& message) {
  standin_counts.faults++;
  // Written at once, so that a process that is killed later has still told the test.
  FILE* log = shared_folder().empty() ? nullptr : fopen((shared_folder() + "/faults").c_str(), "a");
  fprintf(log ? log : stderr, "process %d: %s\n", getpid(), message.c_str());
  if (log) fclose(log);
}

// Machine code for a GPU cannot run here, so the launch's outputs would silently keep their old bytes.
static int refuse_launch() {
  constexpr int DEPTH = 6, OWN_FRAMES = 2;
  void* frames[DEPTH];
  int count = backtrace(frames, DEPTH);
  char** names = backtrace_symbols(frames, count);
  std::string message = "a CUDA kernel that has no stand-in was launched from";
  for (int frame = OWN_FRAMES; frame < count; frame++) message += std::string(" ") + names[frame];
  free(names);
  report_fault(message);
  return cudaSuccess;
}

template <typename Value>
static int answer(Value* place, Value value) {
  *place = value;
  return cudaSuccess;
}

constexpr int CUDA_VERSION = 13000;

static bool is_visible() { return !knob_is("CUDA_VISIBLE_DEVICES", ""); }

extern "C" {

int cudaGetDeviceCount(int* count) { return answer(count, int(is_visible())); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cudaGetDevice(int* device) { return answer(device, 0); }
int cudaDeviceGetAttribute(int* value) { return answer(value, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, CUDA_VERSION); }
int cuCtxGetCurrent(Address* context) { return answer(context, Address(1)); }

int cudaSetDevice(int device) {
  has_context = true;
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, int(has_context));
}

int cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Stand-in H100");
  memset(&card->uuid, 0x11, sizeof card->uuid);
  card->major = 9;
  card->totalGlobalMem = card_bytes();
  card->integrated = knob("STANDIN_INTEGRATED");
  card->multiProcessorCount = 132;
  card->warpSize = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  card->sharedMemPerBlock = 48 * 1024;
  card->l2CacheSize = 50 * MIB;
  for (int axis = 0; axis < 3; axis++) {
    card->maxGridSize[axis] = 65535;
    card->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

int cudaLaunchKernel() { return refuse_launch(); }
int cudaLaunchKernelExC() { return refuse_launch(); }
int __cudaLaunchKernel() { return refuse_launch(); }

// With a handle, PyTorch takes cuBLAS's workspace from its allocator, as it does on a GPU.
int cublasCreate_v2(void** handle) { return answer(handle, malloc(1)); }

}  // extern "C"

SUCCEEDS(cuInit)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasDestroy_v2)
