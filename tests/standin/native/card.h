// What the parts of the stand-in's library share: its lock, its knobs, its counters and its log of faults.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>

using Address = uintptr_t;
constexpr size_t MIB = 1 << 20;

// Defines an entry point that has nothing to do here. C linkage lets it ignore its arguments.
#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }

// One lock for all state: backward runs on a thread of its own.
std::unique_lock<std::recursive_mutex> lock_card();

// Knobs are environment variables, read at each use, so that a test can turn one and its child processes follow.
double knob(const char* name, double otherwise = 0);
bool knob_is(const char* name, const std::string& value);
inline size_t card_bytes() { return knob("STANDIN_CARD_MIB", 81000) * MIB; }
inline size_t context_bytes() { return knob("STANDIN_CONTEXT_MIB", 520) * MIB; }
inline size_t others_bytes() { return knob("STANDIN_OTHERS_MIB") * MIB; }
inline bool is_dry() { return knob("STANDIN_DRY"); }

// library.py declares the same fields, in the same order.
struct Counts {
  uint64_t faults, host_waits, device_waits, maps, unmaps, uploaded_bytes, downloaded_bytes;
  uint64_t stalled_nanoseconds, allocated_bytes, peak_bytes, pinned_bytes;
};
extern "C" Counts standin_counts;

// Whether this process has used the card, which is when a driver makes its context.
extern bool has_context;
inline size_t process_bytes() { return context_bytes() + standin_counts.allocated_bytes; }
size_t free_bytes();

// Where the processes of one test leave their faults and their use of the card. Empty if there is no such folder.
std::string shared_folder();
void report_fault(const std::string& message);

// Tells NVML, in other processes too, what this one holds.
void publish_usage();
