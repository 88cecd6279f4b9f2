// Group norm, once the statistics are known. For each place in `to`, whose images are whole samples.
// table: [sample][scale, mean][row] vectors; beta: [block] vectors.
#include "layers/launch.cl"

PLAIN void group_norm(const global stored *in, const global vec *table, int row, const global vec *beta,
                      global stored *out, Shape to) {
    EACH_PLACE(p, to) {
        const global vec *scale = table + 2 * p.image * row + p.block;
        store(out, index_at(to, p), (load(in, index_at(to, p)) - scale[row]) * scale[0] + beta[p.block]);
    }
}
