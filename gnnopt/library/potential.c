/* A potential on a cluster of atoms, in its own units. The library's header comes first. */
#include <string.h>

/* The energy is that of the atoms whose weight is one, and the forces are its gradient on all. `pairs` has two rows. */
__attribute__((visibility("default"))) int gnnopt_potential(int64_t atoms, const int64_t *species, const double *positions,
                                                            const double *weights, int64_t edges, const int64_t *pairs,
                                                            int threads, double *energy, double *forces, char *message) {
    const potential_inputs inputs = {species, atoms, positions, atoms, weights, atoms, pairs, edges};
    potential_outputs outputs;
    const int failure = potential_run(&inputs, &outputs, threads, message);
    if (failure) return failure;
    *energy = outputs.energy;
    memcpy(forces, outputs.forces, 3 * atoms * sizeof *forces);
    potential_free(&outputs);
    return 0;
}
