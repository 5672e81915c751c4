/* Each kind of loop in threads.h counts its visits to each task, and each thread notes who it is. */
#include <pthread.h>

int threads_left = 1000;
#define pthread_create(...) (threads_left > 0 ? threads_left--, pthread_create(__VA_ARGS__) : 1)
#include "threads.h"

JOB(by_tasks, int64_t count, *visits, *who;) {
    j.who[team->worker] = (intptr_t)pthread_self();
    for (int turn = 0; turn < 3; turn++) {
        FOR_CLAIMED(i, j.count) j.visits[i]++;
        barrier(team);
        FOR_OWN(i, j.count) j.visits[j.count - 1 - i] *= 2;
        barrier(team);
    }
}

JOB(by_runs, int64_t count, *visits;) { FOR_CLAIMED_RUNS(i, j.count) j.visits[i]++; }

/* Adds 15 to zeros. */
void visit(int64_t threads, int64_t count, int64_t *visits, int64_t *who) {
    SHARE(threads, by_tasks, count, visits, who);
    SHARE(threads, by_runs, count, visits);
}
