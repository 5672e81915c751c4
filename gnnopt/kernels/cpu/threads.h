/* Runs a job on a team of threads: OpenMP's, which torch also uses, or without OpenMP those of a pool.
 *
 *     JOB(square, int64_t count; float *x;) { FOR_OWN(i, j.count) j.x[i] *= j.x[i]; }
 *     SHARE(threads, square, count, x);
 *
 * Each thread runs the body, which sees its `team` and a copy `j` of the fields. A team may be smaller than was asked.
 * No loop ends with a barrier. A team of one is a plain call. */
#ifndef GNNOPT_THREADS
#define GNNOPT_THREADS
#include <stdint.h>

typedef struct {
    int64_t worker, size;
    int64_t *claimed, passed; /* the team's count of tasks taken, and how much of it earlier loops made */
} team_t;

typedef void work_t(team_t team, const void *job);

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);

static inline void wait_for_team(int64_t size) {
#pragma omp barrier
}

static inline void run_team(int64_t threads, work_t *work, const void *job, int64_t *claimed) {
#pragma omp parallel num_threads(threads)
    work((team_t){omp_get_thread_num(), omp_get_num_threads(), claimed, 0}, job);
}
#else
#include "pool.h"
#endif

static inline void share_work(int64_t threads, work_t *work, const void *job) {
    _Alignas(64) int64_t claimed[8] = {0}; /* a cache line to itself */
    if (threads > 1) run_team(threads, work, job, claimed);
    else work((team_t){0, 1, claimed, 0}, job);
}

#define JOB(name, ...)                                                                                       \
    typedef struct { __VA_ARGS__ } name##_job;                                                               \
    static inline __attribute__((always_inline)) void name##_body(team_t *const team, const name##_job j);   \
    static void name(team_t team, const void *job) { name##_body(&team, *(const name##_job *)job); }         \
    static inline __attribute__((always_inline)) void name##_body(team_t *const team, const name##_job j)

#define SHARE(threads, name, ...) share_work(threads, name, &(const name##_job){__VA_ARGS__})

static inline void barrier(const team_t *team) {
    if (team->size > 1) wait_for_team(team->size);
}

static inline int64_t start_of(const team_t *team, int64_t worker, int64_t count) {
    if (team->size == 1) return worker * count;
    return count / team->size * worker + (worker < count % team->size ? worker : count % team->size);
}

/* Each thread takes an equal run of the tasks. */
#define FOR_OWN(i, count) \
    for (int64_t i = start_of(team, team->worker, count), i##_end = start_of(team, team->worker + 1, count); i < i##_end; i++)

static inline int64_t claim_task(team_t *team, int64_t count) {
    const int64_t task = (team->size > 1 ? __atomic_fetch_add(team->claimed, 1, __ATOMIC_RELAXED) : (*team->claimed)++) - team->passed;
    if (task < count) return task;
    team->passed += count + team->size; /* Each thread claims one too many. */
    return -1;
}

/* Each thread takes the next task when it is free. A barrier must come between two such loops, and none is left early. */
#define FOR_CLAIMED(i, count) for (int64_t i; (i = claim_task(team, count)) >= 0;)

static inline int64_t claim_run(const team_t *team, int64_t count, int64_t *end) {
    int64_t first = __atomic_load_n(team->claimed, __ATOMIC_RELAXED);
    while (first < count) {
        const int64_t part = (count - first + team->size - 1) / team->size;
        *end = first + (part < 2 && first + 2 <= count ? 2 : part);
        if (__atomic_compare_exchange_n(team->claimed, &first, *end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return first;
    }
    return -1;
}

/* Likewise, but in runs that shrink to two tasks. It must be the job's only loop that claims. */
#define FOR_CLAIMED_RUNS(i, count) for (int64_t i = 0, i##_end = 0; i < i##_end || (i = claim_run(team, count, &i##_end)) >= 0; i++)

#define RAISE_FLAG(flag) __atomic_store_n(flag, 1, __ATOMIC_RELAXED)
#endif
