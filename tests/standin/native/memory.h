// Where memory lives. Device addresses are never mapped, so a host that reads one crashes, as it would with a GPU.
// Their bytes are in a shadow, at a fixed distance.
#pragma once
#include "card.h"

// As a float of any width this is NaN, which spreads to whatever reads memory that holds no value yet.
constexpr int POISON = 0xFF;

bool is_on_device(const void* pointer);
bool is_pinned(const void* pointer);

// Where the host finds the bytes: in the shadow, or at the pointer itself.
char* bytes_at(const void* pointer);
