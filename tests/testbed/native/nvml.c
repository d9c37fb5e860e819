/* As much of NVML as tells how busy the cards and their processes are. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#include "card.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, CARDS = 16 };
struct Process { unsigned pid; unsigned long long memory; unsigned instance, compute_instance; };
struct Sample { unsigned pid; unsigned long long microseconds; unsigned kernel, memory, encoder, decoder; };

/* A handle is the card's number plus one. */
static unsigned users_of(long card, struct CardUser *users) {
    char path[4096];
    snprintf(path, sizeof path, "%s/dev/nvidia%ld", getenv("TESTBED"), card - 1);
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    unsigned alive = 0;
    while (alive < USERS_OF_A_CARD && fread(users + alive, sizeof *users, 1, file))
        alive += users[alive].pid && kill(users[alive].pid, 0) == 0;
    fclose(file);
    return alive;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("TESTBED") ? SUCCESS : DRIVER_NOT_LOADED; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return SUCCESS; }
int nvmlDeviceGetMinorNumber(long card, unsigned *minor) { *minor = card - 1; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    return index < CARDS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) {
    struct CardUser users[USERS_OF_A_CARD];
    rates[0] = rates[1] = 0;
    for (unsigned at = users_of(card, users); at--;) {
        if (users[at].kernel_percent > rates[0]) rates[0] = users[at].kernel_percent;
        if (users[at].memory_percent > rates[1]) rates[1] = users[at].memory_percent;
    }
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, struct Process *processes) {
    struct CardUser users[USERS_OF_A_CARD];
    unsigned room = *count;
    if ((*count = users_of(card, users)) > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) processes[at] = (struct Process){users[at].pid, 1 << 30, -1, -1};
    return SUCCESS;
}

/* As with the driver, an idle process has no sample, and a card without any is an error. */
int nvmlDeviceGetProcessUtilization(long card, struct Sample *samples, unsigned *count, unsigned long long since) {
    struct CardUser users[USERS_OF_A_CARD];
    struct timeval now;
    gettimeofday(&now, NULL);
    unsigned room = samples ? *count : 0, present = users_of(card, users);
    *count = 0;
    for (struct CardUser *user = users; user < users + present; user++)
        if (user->kernel_percent && ++*count <= room)
            samples[*count - 1] = (struct Sample){
                user->pid, now.tv_sec * 1000000ULL + now.tv_usec, user->kernel_percent, user->memory_percent};
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
