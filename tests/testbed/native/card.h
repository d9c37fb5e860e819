/* A card is the file $TESTBED/dev/nvidiaN. Each process on it keeps its load there, and NVML's stand-in reads them. */
#pragma once

enum { USERS_OF_A_CARD = 64 };
struct CardUser { int pid; unsigned kernel_percent, memory_percent; };
