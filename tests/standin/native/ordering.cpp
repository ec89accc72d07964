#include "ordering.h"

#include <algorithm>
#include <map>

void Clock::join(const Clock& other) {
  for (int stream = 0; stream < STREAMS; stream++) ticks[stream] = std::max(ticks[stream], other.ticks[stream]);
  seconds = std::max(seconds, other.seconds);
}

Clock& clock_of(int stream) {
  static Clock host, streams[STREAMS];
  return stream == HOST ? host : streams[stream];
}

namespace {

// The last write of a range of bytes, and each stream's last read since. Tick 0 is before all work.
struct History {
  Address end;
  int writer = 0;
  uint32_t written = 0;
  std::array<uint32_t, STREAMS> read{};
};

// Ranges that cover all addresses and do not overlap, by their start.
using Histories = std::map<Address, History>;
Histories& histories = *new Histories{{0, History{UINTPTR_MAX}}};

// Cuts the range that holds the address, so that one starts there.
Histories::iterator range_from(Address address) {
  auto holder = std::prev(histories.upper_bound(address));
  if (holder->first == address) return holder;
  History rest = holder->second;
  holder->second.end = address;
  return histories.emplace(address, rest).first;
}

// A stream whose access conflicts with this one and has not been waited for, or -1.
int unawaited_stream(const History& history, const Clock& clock, Access access) {
  if (history.written > clock.ticks[history.writer]) return history.writer;
  for (int stream = 0; access == Access::write && stream < STREAMS; stream++)
    if (history.read[stream] > clock.ticks[stream]) return stream;
  return -1;
}

}  // namespace

void check_access(int stream, Address start, size_t size, Access access, const char* what) {
  if (size == 0) return;
  const Clock& clock = clock_of(stream);
  auto first = range_from(start), last = range_from(start + size);
  int rival = -1;
  for (auto range = first; range != last; ++range) {
    rival = std::max(rival, unawaited_stream(range->second, clock, access));
    if (access == Access::read && stream != HOST) range->second.read[stream] = clock.ticks[stream];
  }
  if (access == Access::write) {
    histories.erase(std::next(first), last);
    // All later work follows what the host has done, so its write needs no record.
    first->second = stream == HOST ? History{start + size} : History{start + size, stream, clock.ticks[stream]};
  }
  if (rival >= 0)
    report_fault(std::string("unordered access: ") + what + " on " +
                 (stream == HOST ? "the host" : "stream " + std::to_string(stream)) +
                 (access == Access::write ? " writes " : " reads ") + std::to_string(size) + " bytes that stream " +
                 std::to_string(rival) + " may still use");
}
