/* Classifies the nodes of a graph with no Python. From the folder above:
 *
 *     gnnopt export gcn --width 16 -o gcn.gnnopt && gnnopt library gcn.gnnopt -o build
 *     cc -std=c99 examples/classify.c -Ibuild -Lbuild -lgcn -Wl,-rpath,build -o classify && ./classify
 *
 * The graph is a ring whose nodes also have self loops. build/gcn.h names the model's inputs and outputs. */
#include <stdio.h>

#include "gcn.h"

enum { NODES = 12, EDGES = 3 * NODES, WIDTH = 16, CLASSES = 16 };

int main(void) {
    int64_t src[EDGES], dst[EDGES];
    float x[NODES * WIDTH];
    for (int e = 0; e < EDGES; e++) dst[e] = e / 3, src[e] = (e / 3 + e % 3 + NODES - 1) % NODES;
    for (int i = 0; i < NODES * WIDTH; i++) x[i] = (float)(i * i % 23) / 11 - 1;

    const gcn_inputs inputs = {.graph_nodes = NODES, .graph_src = src, .graph_src_count = EDGES,
                               .graph_dst = dst, .graph_dst_count = EDGES, .x = x, .x_count = NODES};
    gcn_outputs outputs;
    char message[GCN_MESSAGE_BYTES];
    if (gcn_run(&inputs, &outputs, 1, message) != GCN_OK) {
        fprintf(stderr, "%s\n", message);
        return 1;
    }
    for (int node = 0; node < outputs.output_count; node++) {
        const float *const scores = outputs.output + node * CLASSES;
        int best = 0;
        for (int c = 1; c < CLASSES; c++) best = scores[c] > scores[best] ? c : best;
        printf("node %d: class %d\n", node, best);
    }
    gcn_free(&outputs);
    return 0;
}
