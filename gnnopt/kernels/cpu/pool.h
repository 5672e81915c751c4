/* The threads of threads.h where there is no OpenMP. They start at first need and last as long as the process.
 *
 * The pool serves one caller at a time. Another that comes meanwhile works alone, since the cores are taken. */
#include <pthread.h>

enum { POOL_SPINS = 2000, POOL_LIMIT = 1024, POOL_STACK_BYTES = 8 << 20 /* macOS would give a sixteenth */ };

/* A number that only grows, and that threads wait on. */
typedef struct {
    _Alignas(64) int64_t value;
    int64_t sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} beacon_t;

typedef struct {
    beacon_t round;    /* POOL_LIMIT times the jobs so far, plus the number of helpers in the last */
    beacon_t barriers; /* that have been passed */
    int64_t arrived, is_taken, helpers, *claimed;
    work_t *work;
    const void *job;
} pool_t;

/* All sources of a library share it, and an exported file's may be older. So any change here needs a new name. */
__attribute__((weak, visibility("hidden"))) pool_t gnnopt_pool_1;
#define POOL gnnopt_pool_1

static void empty_pool(void) {
    const beacon_t fresh = {0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    POOL = (pool_t){fresh, fresh};
}

/* A child of `fork` has none of the threads. */
__attribute__((constructor)) static void open_pool(void) {
    empty_pool();
    if (pthread_atfork(0, 0, empty_pool)) POOL.is_taken = 1;
}

static int64_t await_change(beacon_t *beacon, int64_t old) {
    int64_t value;
    for (int spin = 0; spin < POOL_SPINS; spin++) {
        if ((value = __atomic_load_n(&beacon->value, __ATOMIC_ACQUIRE)) != old) return value;
#if __x86_64__
        __builtin_ia32_pause();
#elif __aarch64__
        __asm__ volatile("isb");
#endif
    }
    pthread_mutex_lock(&beacon->lock);
    __atomic_fetch_add(&beacon->sleepers, 1, __ATOMIC_SEQ_CST);
    while ((value = __atomic_load_n(&beacon->value, __ATOMIC_SEQ_CST)) == old) pthread_cond_wait(&beacon->changed, &beacon->lock);
    __atomic_fetch_sub(&beacon->sleepers, 1, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&beacon->lock);
    return value;
}

static void announce(beacon_t *beacon, int64_t value) {
    __atomic_store_n(&beacon->value, value, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&beacon->sleepers, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&beacon->lock);
    pthread_cond_broadcast(&beacon->changed);
    pthread_mutex_unlock(&beacon->lock);
}

/* Returns the count of barriers that the last to arrive raises. */
static int64_t arrive(int64_t size) {
    const int64_t passed = __atomic_load_n(&POOL.barriers.value, __ATOMIC_ACQUIRE);
    if (__atomic_add_fetch(&POOL.arrived, 1, __ATOMIC_ACQ_REL) == size) {
        __atomic_store_n(&POOL.arrived, 0, __ATOMIC_RELAXED);
        announce(&POOL.barriers, passed + 1);
    }
    return passed;
}

static inline void wait_for_team(int64_t size) { await_change(&POOL.barriers, arrive(size)); }

/* No round before a helper was started had a place for it, and none that has can end without it. */
static void *help(void *number) {
    for (int64_t round = 0;;) {
        const int64_t worker = (intptr_t)number, size = (round = await_change(&POOL.round, round)) % POOL_LIMIT + 1;
        if (worker >= size) continue;
        POOL.work((team_t){worker, size, POOL.claimed, 0}, POOL.job);
        arrive(size);
    }
    return 0;
}

static int start_helper(intptr_t number) {
    pthread_attr_t attributes;
    pthread_t thread;
    if (pthread_attr_init(&attributes)) return 0;
    pthread_attr_setstacksize(&attributes, POOL_STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    const int failed = pthread_create(&thread, &attributes, help, (void *)number);
    pthread_attr_destroy(&attributes);
    return !failed;
}

static inline void run_team(int64_t threads, work_t *work, const void *job, int64_t *claimed) {
    if (__atomic_exchange_n(&POOL.is_taken, 1, __ATOMIC_ACQUIRE)) return work((team_t){0, 1, claimed, 0}, job);
    while (POOL.helpers + 1 < threads && POOL.helpers + 1 < POOL_LIMIT && start_helper(POOL.helpers + 1)) POOL.helpers++;
    const int64_t size = threads <= POOL.helpers ? threads : POOL.helpers + 1;
    POOL.work = work, POOL.job = job, POOL.claimed = claimed;
    announce(&POOL.round, (POOL.round.value / POOL_LIMIT + 1) * POOL_LIMIT + size - 1);
    work((team_t){0, size, claimed, 0}, job);
    wait_for_team(size);
    __atomic_store_n(&POOL.is_taken, 0, __ATOMIC_RELEASE);
}
