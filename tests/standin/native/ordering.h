// Which work is ordered before which. Work runs as soon as it is queued; vector clocks tell whether a GPU, which
// promises only the order of streams and events, could have run it otherwise.
#pragma once
#include <array>

#include "card.h"

// The default stream, and PyTorch's pools of 32 at two priorities. Any more share these places.
constexpr int STREAMS = 65;
constexpr int HOST = -1;

// What a stream, an event or the host has waited for.
struct Clock {
  std::array<uint32_t, STREAMS> ticks{};  // how much of each stream's work
  double seconds = 0;                     // the modelled time at which all of that has ended

  void join(const Clock& other);
};

// The clock of a stream, or of HOST.
Clock& clock_of(int stream);

enum class Access { read, write };

// Notes an access by the stream's latest work, and reports a fault unless it follows those that it conflicts with.
void check_access(int stream, Address start, size_t size, Access access, const char* what);
