// The last step of global pooling: from the first rows of a table, [sample][2][row] vectors, to a tensor of one
// pixel a sample. For each place in `to`.
#include "layers/launch.cl"

PLAIN void global_pool(const global vec *table, int row, global stored *out, Shape to) {
    EACH_PLACE(p, to) store(out, index_at(to, p), table[2 * p.image * row + p.block]);
}
