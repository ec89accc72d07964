// Queuing work on a stream, and the host's waits for it.
#pragma once
#include "ordering.h"

// Queues work that takes this long, and returns the stream's number.
int enqueue(void* stream_handle, double seconds);

void wait_on_host(const Clock& clock);
void wait_for_all_streams();
extern "C" int cudaDeviceSynchronize();

// In copies.cpp: ends the copies of pinned memory that the host has now waited for.
void finish_awaited_copies();
