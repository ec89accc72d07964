// Copies and fills.
//
// The host's own reads and writes pass no call that could check their order. So a download into pinned memory shows
// NaNs until the host has waited for it, and a copy's pinned bytes are compared when it ends, to catch a write.
#include <driver_types.h>

#include <cstring>
#include <map>
#include <string_view>

#include "memory.h"
#include "streams.h"

namespace {

constexpr double PAGEABLE_SLOWDOWN = 5;  // The driver stages such a copy through buffers of its own.

double memory_rate() { return knob("STANDIN_MEMORY_GBPS", 2500) * 1e9; }
double link_rate() { return knob("STANDIN_LINK_GBPS", 50) * 1e9; }

// A dry run still moves small tensors, whose values may decide what the program does.
bool moves_bytes(size_t size) { return size <= MIB || !is_dry(); }

// A copy from or to pinned memory that the host has not waited for.
struct PendingCopy {
  size_t size;
  int stream;
  uint32_t tick;
  size_t checksum;       // of the pinned bytes as the copy left them
  std::string withheld;  // what a download will deliver
};

// By pinned address. They do not overlap.
using PendingCopies = std::map<char*, PendingCopy>;
PendingCopies& pending = *new PendingCopies;

size_t checksum(const char* start, size_t size) { return std::hash<std::string_view>()({start, size}); }

PendingCopies::iterator finish(PendingCopies::iterator entry) {
  auto& [start, copy] = *entry;
  if (checksum(start, copy.size) != copy.checksum)
    report_fault("unordered access: the host wrote to " + std::to_string(copy.size) + " pinned bytes that stream " +
                 std::to_string(copy.stream) + " may still use");
  copy.withheld.copy(start, copy.withheld.size());
  return pending.erase(entry);
}

// A later copy must find the true bytes. Whether it was ordered after the earlier ones is check_access's to say.
void finish_copies_within(char* start, size_t size) {
  auto entry = pending.lower_bound(start);
  if (entry != pending.begin() && std::prev(entry)->first + std::prev(entry)->second.size > start) --entry;
  while (entry != pending.end() && entry->first < start + size) entry = finish(entry);
}

void leave_pending(char* start, size_t size, int stream, bool is_download) {
  std::string withheld(start, is_download ? size : 0);
  memset(start, POISON, withheld.size());
  pending[start] = {size, stream, clock_of(stream).ticks[stream], checksum(start, size), std::move(withheld)};
}

}  // namespace

void finish_awaited_copies() {
  for (auto entry = pending.begin(); entry != pending.end();)
    entry = entry->second.tick <= clock_of(HOST).ticks[entry->second.stream] ? finish(entry) : std::next(entry);
}

extern "C" {

int cudaMemcpyAsync(char* target, char* source, size_t size, cudaMemcpyKind, void* stream_handle) {
  auto lock = lock_card();
  if (size == 0) return cudaSuccess;
  bool is_upload = !is_on_device(source) && is_on_device(target);
  bool is_download = is_on_device(source) && !is_on_device(target);
  char* host = is_upload ? source : target;
  bool is_pageable = !is_on_device(host) && !is_pinned(host);

  double rate = is_on_device(host) ? memory_rate() / 2 : link_rate() / (is_pageable ? PAGEABLE_SLOWDOWN : 1);
  int stream = enqueue(stream_handle, size / rate);
  const char* what = is_upload ? "an upload" : is_download ? "a download" : "a copy";
  if (is_on_device(source) || is_pinned(source)) check_access(stream, Address(source), size, Access::read, what);
  if (is_on_device(target) || is_pinned(target)) check_access(stream, Address(target), size, Access::write, what);
  if (is_upload) standin_counts.uploaded_bytes += size;
  if (is_download) standin_counts.downloaded_bytes += size;

  finish_copies_within(host, size);
  if (moves_bytes(size)) memmove(bytes_at(target), bytes_at(source), size);
  if (is_pinned(host) && !is_dry()) leave_pending(host, size, stream, is_download);
  if (is_pageable && !is_upload) wait_on_host(clock_of(stream));  // CUDA returns only once such a copy has ended.
  return cudaSuccess;
}

int cudaStreamSynchronize(void* stream);

int cudaMemcpy(char* target, char* source, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

int cudaMemsetAsync(char* target, int value, size_t size, void* stream_handle) {
  auto lock = lock_card();
  check_access(enqueue(stream_handle, size / memory_rate()), Address(target), size, Access::write, "a fill");
  if (moves_bytes(size)) memset(bytes_at(target), value, size);
  return cudaSuccess;
}

}  // extern "C"
