/* A potential as a KIM API portable model. `kim.py` defines its name, elements, cutoff, hops and units first.
 *
 * The simulator gives ghost atoms as far out as the model can see, so ranks exchange nothing here. Only the atoms within
 * HOPS edges of a contributing one are evaluated, and the outermost of them only with their edges inwards. */
#include <math.h>
#include <stdlib.h>

#pragma GCC visibility push(default)
#include "KIM_CollectionItemType.h"
#include "KIM_ModelHeaders.h"
#pragma GCC visibility pop

typedef struct {
    double cutoff, influence; /* in the simulator's unit */
    double length, energy;    /* the model's units, in the simulator's */
} model_t;

typedef struct {
    int64_t atoms, edges, room, *places, *species, *pairs;
    int *particles;
    double *positions, *weights, *forces;
} cluster_t;

static const char *const NO_MEMORY = "no memory could be allocated";

static int add_edge(cluster_t *c, int64_t first, int64_t second) {
    if (c->edges == c->room) {
        int64_t *const pairs = realloc(c->pairs, 4 * c->room * sizeof *pairs);
        if (!pairs) return 1;
        memcpy(pairs + 2 * c->room, pairs + c->room, c->room * sizeof *pairs);
        c->pairs = pairs, c->room *= 2;
    }
    c->pairs[c->edges] = first, c->pairs[c->room + c->edges++] = second;
    return 0;
}

/* Breadth first from the contributing particles. Returns null, or why it failed. */
static const char *gather(const model_t *model, const KIM_ModelComputeArguments *arguments, int count, const int *contributes,
                          const double *coordinates, cluster_t *c) {
    for (int i = 0; i < count; i++)
        if ((c->places[i] = contributes[i] ? c->atoms : -1) >= 0) c->weights[c->atoms] = 1, c->particles[c->atoms++] = i;
    int64_t first = 0;
    for (int hop = 0; hop < HOPS; hop++)
        for (const int64_t end = c->atoms; first < end; first++) {
            const int i = c->particles[first], *neighbours;
            int degree;
            if (KIM_ModelComputeArguments_GetNeighborList(arguments, 0, i, &degree, &neighbours)) return "the simulator gave no neighbours";
            for (const int *j = neighbours; j < neighbours + degree; j++) {
                double square = 0;
                for (int k = 0; k < 3; k++) square += pow(coordinates[3 * (int64_t)*j + k] - coordinates[3 * (int64_t)i + k], 2);
                if (square >= model->cutoff * model->cutoff) continue;
                if (c->places[*j] < 0) c->weights[c->places[*j] = c->atoms] = 0, c->particles[c->atoms++] = *j;
                const int64_t second = c->places[*j];
                if (add_edge(c, first, second) || (hop == HOPS - 1 && second >= end && add_edge(c, second, first))) return NO_MEMORY;
            }
        }
    memmove(c->pairs + c->edges, c->pairs + c->room, c->edges * sizeof *c->pairs);
    return 0;
}

#define ARGUMENT(Kind, name, into) KIM_ModelComputeArguments_GetArgumentPointer##Kind(arguments, KIM_COMPUTE_ARGUMENT_NAME_##name, &into)

static const char *evaluate(const model_t *model, const KIM_ModelComputeArguments *arguments, cluster_t *c, char *message) {
    int *count, *codes, *contributes, threads = 1;
    double *coordinates, *energy, *forces, *virial, total = 0;
    if (ARGUMENT(Integer, numberOfParticles, count) || ARGUMENT(Integer, particleSpeciesCodes, codes) ||
        ARGUMENT(Integer, particleContributing, contributes) || ARGUMENT(Double, coordinates, coordinates) ||
        ARGUMENT(Double, partialEnergy, energy) || ARGUMENT(Double, partialForces, forces) || ARGUMENT(Double, partialVirial, virial))
        return "the simulator gave no particles";
    const size_t room = (size_t)*count + 1;
    c->room = 1024;
    if (!(c->places = malloc(room * 8)) || !(c->species = malloc(room * 8)) || !(c->particles = malloc(room * sizeof(int))) ||
        !(c->weights = malloc(room * 8)) || !(c->positions = malloc(room * 24)) || !(c->forces = malloc(room * 24)) ||
        !(c->pairs = malloc(2 * c->room * 8)))
        return NO_MEMORY;
    const char *const failure = gather(model, arguments, *count, contributes, coordinates, c);
    if (failure) return failure;
    /* About the first atom, since a model in float32 would lose digits far from the origin. */
    for (int64_t a = 0; a < c->atoms; a++) {
        c->species[a] = codes[c->particles[a]];
        for (int k = 0; k < 3; k++)
            c->positions[3 * a + k] = (coordinates[3 * (int64_t)c->particles[a] + k] - coordinates[3 * (int64_t)*c->particles + k]) / model->length;
    }
    const char *const asked = getenv("OMP_NUM_THREADS");
    if (asked && atoi(asked) > 1) threads = atoi(asked);
    if (c->atoms && gnnopt_potential(c->atoms, c->species, c->positions, c->weights, c->edges, c->pairs, threads, &total, c->forces, message))
        return message;
    if (energy) *energy = total * model->energy;
    if (forces) memset(forces, 0, 3 * (size_t)*count * sizeof *forces);
    if (virial) memset(virial, 0, 6 * sizeof *virial);
    for (int64_t a = 0; a < c->atoms; a++) {
        const double *const r = c->positions + 3 * a, *const f = c->forces + 3 * a;
        static const int rows[] = {0, 1, 2, 1, 0, 0}, columns[] = {0, 1, 2, 2, 2, 1};
        for (int k = 0; forces && k < 3; k++) forces[3 * (int64_t)c->particles[a] + k] = f[k] * model->energy / model->length;
        for (int k = 0; virial && k < 6; k++) virial[k] -= r[rows[k]] * f[columns[k]] * model->energy;
    }
    return 0;
}

static int compute(const KIM_ModelCompute *handle, const KIM_ModelComputeArguments *arguments) {
    void *model;
    cluster_t c = {0};
    char message[POTENTIAL_MESSAGE_BYTES];
    KIM_ModelCompute_GetModelBufferPointer(handle, &model);
    const char *const failure = evaluate(model, arguments, &c, message);
    free(c.places), free(c.species), free(c.particles), free(c.weights), free(c.positions), free(c.forces), free(c.pairs);
    if (failure) KIM_ModelCompute_LogEntry(handle, KIM_LOG_VERBOSITY_error, failure, __LINE__, NAME);
    return failure != 0;
}

static int create_arguments(const KIM_ModelCompute *handle, KIM_ModelComputeArgumentsCreate *arguments) {
#define OPTIONAL(name) KIM_ModelComputeArgumentsCreate_SetArgumentSupportStatus(arguments, KIM_COMPUTE_ARGUMENT_NAME_##name, KIM_SUPPORT_STATUS_optional)
    return OPTIONAL(partialEnergy) || OPTIONAL(partialForces) || OPTIONAL(partialVirial);
}

static int destroy_arguments(const KIM_ModelCompute *handle, KIM_ModelComputeArgumentsDestroy *arguments) { return 0; }

static int destroy(KIM_ModelDestroy *handle) {
    void *model;
    KIM_ModelDestroy_GetModelBufferPointer(handle, &model);
    return free(model), 0;
}

static int create(KIM_ModelCreate *handle, KIM_LengthUnit length, KIM_EnergyUnit energy, KIM_ChargeUnit charge,
                  KIM_TemperatureUnit temperature, KIM_TimeUnit time) {
#define CONVERT(of_length, of_energy, into)                                                                                     \
    KIM_ModelCreate_ConvertUnit(KIM_LENGTH_UNIT_A, KIM_ENERGY_UNIT_eV, charge, temperature, time, length, energy, charge, temperature, \
                                time, of_length, of_energy, 0, 0, 0, into)
#define ROUTINE(name, function) KIM_ModelCreate_SetRoutinePointer(handle, KIM_MODEL_ROUTINE_NAME_##name, KIM_LANGUAGE_NAME_c, 1, (KIM_Function *)function)
    static const int needs_no_neighbours_of_ghosts = HOPS == 1;
    model_t *const model = malloc(sizeof *model);
    int failed = !model || CONVERT(1, 0, &model->length) || CONVERT(0, 1, &model->energy) ||
                 KIM_ModelCreate_SetUnits(handle, length, energy, KIM_CHARGE_UNIT_unused, KIM_TEMPERATURE_UNIT_unused, KIM_TIME_UNIT_unused) ||
                 KIM_ModelCreate_SetModelNumbering(handle, KIM_NUMBERING_zeroBased) || ROUTINE(Compute, compute) ||
                 ROUTINE(ComputeArgumentsCreate, create_arguments) || ROUTINE(ComputeArgumentsDestroy, destroy_arguments) ||
                 ROUTINE(Destroy, destroy);
    for (int i = 0; !failed && i < (int)(sizeof elements / sizeof *elements); i++)
        failed = KIM_ModelCreate_SetSpeciesCode(handle, KIM_SpeciesName_FromString(elements[i]), i);
    if (failed) return free(model), 1;
    model->length *= LENGTH_IN_ANGSTROMS, model->energy *= ENERGY_IN_EV;
    model->cutoff = CUTOFF * model->length, model->influence = HOPS * model->cutoff;
    KIM_ModelCreate_SetModelBufferPointer(handle, model);
    KIM_ModelCreate_SetInfluenceDistancePointer(handle, &model->influence);
    KIM_ModelCreate_SetNeighborListPointers(handle, 1, &model->cutoff, &needs_no_neighbours_of_ghosts);
    return 0;
}

/* How the KIM API finds a model in a library: version 2 of its SharedLibrarySchema. */
#pragma GCC visibility push(default)
int kim_shared_library_schema_version = 2;
struct {
    KIM_CollectionItemType type;
    const char *name;
    KIM_LanguageName language;
    KIM_Function *create;
    const void *driver, *specification;
    struct {
        int count;
        const void *files;
    } parameters, metadata;
} kim_shared_library_schema = {.name = NAME, .create = (KIM_Function *)create};
#pragma GCC visibility pop

__attribute__((constructor)) static void finish_schema(void) {
    kim_shared_library_schema.type = KIM_COLLECTION_ITEM_TYPE_portableModel, kim_shared_library_schema.language = KIM_LANGUAGE_NAME_c;
}
