// Streams and events. An event is the clock that its stream had when it was recorded.
#include "streams.h"

#include <driver_types.h>

#include <algorithm>
#include <map>

namespace {

// A GPU never shows two events at the same time. This is less than the step between two readings in clock.py.
constexpr double EVENT_MILLISECONDS = 1e-5;

int number_of(void* handle) {
  static auto& numbers = *new std::map<void*, int>;
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) return 0;
  // Numbered at first use: PyTorch creates many more streams than it uses.
  return numbers.emplace(handle, 1 + numbers.size() % (STREAMS - 1)).first->second;
}

// Work ends as late as it may, which is when the host waits for it. Code that counts on luck then has none.
int query(const Clock& clock) {
  for (int stream = 0; stream < STREAMS; stream++)
    if (clock.ticks[stream] > clock_of(HOST).ticks[stream]) return cudaErrorNotReady;
  return cudaSuccess;
}

}  // namespace

int enqueue(void* stream_handle, double seconds) {
  int stream = number_of(stream_handle);
  Clock& clock = clock_of(stream);
  clock.join(clock_of(HOST));
  clock.ticks[stream]++;
  clock.seconds += seconds;
  return stream;
}

void wait_on_host(const Clock& clock) {
  clock_of(HOST).join(clock);
  finish_awaited_copies();
}

void wait_for_all_streams() {
  Clock all;
  for (int stream = 0; stream < STREAMS; stream++) all.join(clock_of(stream));
  wait_on_host(all);
}

extern "C" {

// These three serve the kernels, which are in Python.

void standin_enqueue(void* stream, double seconds) {
  auto lock = lock_card();
  enqueue(stream, seconds);
}

void standin_access(void* stream, Address start, size_t size, bool writes, const char* what) {
  auto lock = lock_card();
  check_access(number_of(stream), start, size, writes ? Access::write : Access::read, what);
}

double standin_host_seconds() {
  auto lock = lock_card();
  return clock_of(HOST).seconds;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

int cudaStreamCreateWithPriority(void** stream) {
  *stream = malloc(1);
  return cudaSuccess;
}

int cudaStreamGetPriority(void*, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void*, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamQuery(void* stream) {
  auto lock = lock_card();
  return query(clock_of(number_of(stream)));
}

int cudaStreamWaitEvent(void* stream, Clock* event) {
  auto lock = lock_card();
  Clock& clock = clock_of(number_of(stream));
  double stall = event->seconds - std::max(clock.seconds, clock_of(HOST).seconds);
  if (number_of(stream) == 0 && stall > 0) standin_counts.stalled_nanoseconds += stall * 1e9;
  clock.join(*event);
  return cudaSuccess;
}

int cudaEventSynchronize(Clock* event) {
  auto lock = lock_card();
  wait_on_host(*event);
  standin_counts.host_waits++;
  return cudaSuccess;
}

int cudaStreamSynchronize(void* stream) {
  auto lock = lock_card();
  return cudaEventSynchronize(&clock_of(number_of(stream)));
}

int cudaDeviceSynchronize() {
  auto lock = lock_card();
  wait_for_all_streams();
  standin_counts.device_waits++;
  return cudaSuccess;
}

int cudaEventCreateWithFlags(Clock** event) {
  *event = new Clock;
  return cudaSuccess;
}

int cudaEventDestroy(Clock* event) {
  delete event;
  return cudaSuccess;
}

int cudaEventRecord(Clock* event, void* stream) {
  auto lock = lock_card();
  *event = clock_of(number_of(stream));
  event->join(clock_of(HOST));
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Clock* event, void* stream) { return cudaEventRecord(event, stream); }

int cudaEventQuery(Clock* event) {
  auto lock = lock_card();
  return query(*event);
}

int cudaEventElapsedTime(float* milliseconds, Clock* start, Clock* end) {
  *milliseconds = (end->seconds - start->seconds) * 1e3 + EVENT_MILLISECONDS;
  return cudaSuccess;
}

}  // extern "C"

SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
