// Lets traversal.py call the GAP suite's search. Built with the suite's own flags, and its src folder as an include path.
#define main gap_main
#include "bfs.cc"

static NodeID **index_of(int64_t nodes, const int32_t *offsets, NodeID *neighbours) {
    NodeID **index = new NodeID *[nodes + 1];
    for (int64_t i = 0; i <= nodes; i++) index[i] = neighbours + offsets[i];
    return index;
}

// The caller keeps the lists alive, and gives the same ones twice for an undirected graph.
extern "C" Graph *graph_of(int64_t nodes, int32_t *out_offsets, NodeID *outs, int32_t *in_offsets, NodeID *ins) {
    NodeID **index = index_of(nodes, out_offsets, outs);
    return ins == outs ? new Graph(nodes, index, outs) : new Graph(nodes, index, outs, index_of(nodes, in_offsets, ins), ins);
}

extern "C" void search(const Graph *graph, int64_t source, NodeID *parents_or_null) {
    const pvector<NodeID> parents = DOBFS(*graph, source);
    if (parents_or_null) std::copy(parents.begin(), parents.end(), parents_or_null);
}
